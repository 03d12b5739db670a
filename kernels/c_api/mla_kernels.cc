// The exported functions: they lock, delegate, and turn statuses and exceptions into C's terms.
#include "kernels/c_api/include/mla_kernels.h"

#include <array>
#include <exception>
#include <new>

#include "kernels/base/status_macros.h"
#include "kernels/c_api/checks.h"
#include "kernels/c_api/choice.h"
#include "kernels/c_api/handles.h"
#include "kernels/c_api/step.h"
#include "kernels/c_api/test_once.h"
#include "kernels/c_api/write_rows.h"

namespace mla::c_api {
namespace {

thread_local std::array<char, 1024> last_error;

mla_status Fail(mla_status status, absl::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

template <typename Call>
mla_status Guard(const Call& call) {
  try {
    const absl::Status status = call();
    switch (status.code()) {
      case absl::StatusCode::kOk:
        return MLA_OK;
      case absl::StatusCode::kInvalidArgument:
      case absl::StatusCode::kResourceExhausted:
      case absl::StatusCode::kFailedPrecondition:
      case absl::StatusCode::kUnavailable:
        return Fail(static_cast<mla_status>(status.code()), status.message());
      default:
        return Fail(MLA_INTERNAL, status.message());
    }
  } catch (const std::bad_alloc&) {
    return Fail(MLA_RESOURCE_EXHAUSTED, "out of host memory");
  } catch (const std::exception& error) {
    return Fail(MLA_INTERNAL, error.what());
  }
}

// Calls `call` under the device's lock.
template <typename Call>
mla_status WithDevice(mla_device* device, const Call& call) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("device", device));
    const std::lock_guard lock(device->shared->mutex);
    return call(*device->shared);
  });
}

template <typename Call>
mla_status WithChoice(mla_device* device, const mla_choose_args* args, const Call& call) {
  return WithDevice(device, [&](SharedDevice& shared) {
    MLA_ASSIGN_OR_RETURN(const Choice parsed, Choice::Parse(args));
    MLA_RETURN_IF_ERROR(TestIndexerOnce(shared));
    return call(parsed);
  });
}

template <typename Call>
mla_status WithStep(mla_device* device, const mla_step* step, const Call& call) {
  return WithDevice(device, [&](SharedDevice& shared) {
    MLA_ASSIGN_OR_RETURN(const Step parsed, Step::Parse(*shared.device, step));
    MLA_RETURN_IF_ERROR(TestStepsOnce(shared, parsed.layout(), parsed.foreign()));
    return call(parsed);
  });
}

}  // namespace
}  // namespace mla::c_api

using mla::c_api::CheckNotNull;
using mla::c_api::Choice;
using mla::c_api::Guard;
using mla::c_api::SharedDevice;
using mla::c_api::Step;
using mla::c_api::WithChoice;
using mla::c_api::WithDevice;
using mla::c_api::WithStep;

const char* mla_version() { return MLA_VERSION; }

const char* mla_last_error() { return mla::c_api::last_error.data(); }

mla_status mla_device_open(const mla_device_options* options, mla_device** device) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("device", static_cast<void*>(device)));
    *device = nullptr;
    MLA_ASSIGN_OR_RETURN(const auto parsed, mla::c_api::ParseDeviceOptions(options));
    auto shared = std::make_shared<SharedDevice>();
    MLA_ASSIGN_OR_RETURN(shared->device, mla::OpenDevice(parsed));
    *device = new mla_device{std::move(shared)};
    return absl::OkStatus();
  });
}

void mla_device_close(mla_device* device) { delete device; }

mla_status mla_device_allocate(mla_device* device, size_t bytes, void** address) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("address", static_cast<void*>(address)));
    *address = nullptr;
    MLA_RETURN_IF_ERROR(CheckNotNull("device", device));
    if (bytes == 0) return absl::OkStatus();
    SharedDevice& shared = *device->shared;
    const std::lock_guard lock(shared.mutex);
    MLA_ASSIGN_OR_RETURN(mla::Buffer buffer, shared.device->Allocate(mla::Memory::kDevice, bytes));
    void* const allocated = buffer.get();
    shared.allocations.emplace(allocated, std::move(buffer));
    *address = allocated;
    return absl::OkStatus();
  });
}

mla_status mla_device_free(mla_device* device, void* address) {
  return WithDevice(device, [&](SharedDevice& shared) {
    if (address == nullptr || shared.allocations.erase(address) == 1) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError("address is not allocated by this device, or is freed");
  });
}

mla_status mla_plan_create(mla_device* device, const mla_plan_options* options, mla_plan** plan) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("plan", static_cast<void*>(plan)));
    *plan = nullptr;
    MLA_RETURN_IF_ERROR(CheckNotNull("device", device));
    const std::lock_guard lock(device->shared->mutex);
    MLA_ASSIGN_OR_RETURN(const auto parsed, mla::c_api::ParsePlanOptions(options));
    MLA_RETURN_IF_ERROR(mla::c_api::TestRowsOnce(*device->shared, mla::c_api::LayoutOf(parsed)));
    MLA_ASSIGN_OR_RETURN(auto created,
                         mla::c_api::ResidentPlan::Create(*device->shared->device, parsed));
    *plan = new mla_plan{device->shared, std::move(created)};
    return absl::OkStatus();
  });
}

void mla_plan_destroy(mla_plan* plan) {
  if (plan == nullptr) return;
  const std::unique_ptr<mla_plan> owned(plan);
  const std::lock_guard lock(plan->shared->mutex);
  plan->plan.reset();
}

mla_status mla_plan_update(mla_plan* plan, const mla_batch* batch, void* stream) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("plan", plan));
    const std::lock_guard lock(plan->shared->mutex);
    return plan->plan->Update(batch, {stream});
  });
}

mla_status mla_plan_run(mla_plan* plan, const mla_run_args* args, void* stream) {
  return Guard([&] {
    MLA_RETURN_IF_ERROR(CheckNotNull("plan", plan));
    const std::lock_guard lock(plan->shared->mutex);
    return plan->plan->Run(args, {stream});
  });
}

mla_status mla_step_measure(mla_device* device, const mla_step* step, size_t* plan_bytes,
                            size_t* workspace_bytes) {
  return WithStep(device, step, [&](const Step& parsed) {
    MLA_RETURN_IF_ERROR(CheckNotNull("plan_bytes", plan_bytes));
    MLA_RETURN_IF_ERROR(CheckNotNull("workspace_bytes", workspace_bytes));
    *plan_bytes = parsed.plan_bytes();
    *workspace_bytes = parsed.workspace_bytes();
    return absl::OkStatus();
  });
}

mla_status mla_step_plan(mla_device* device, const mla_step* step, const mla_step_tables* tables,
                         void* plan, size_t plan_bytes, void* stream) {
  return WithStep(device, step, [&](const Step& parsed) {
    return parsed.Plan(tables, {static_cast<uint8_t*>(plan), plan_bytes}, {stream});
  });
}

mla_status mla_step_run(mla_device* device, const mla_step* step, const void* plan,
                        size_t plan_bytes, const mla_run_args* args, void* stream) {
  return WithStep(device, step, [&](const Step& parsed) {
    // The same tables serve Plan, which writes them.
    return parsed.Run({static_cast<uint8_t*>(const_cast<void*>(plan)), plan_bytes}, args, {stream});
  });
}

mla_status mla_step_plan_and_run(mla_device* device, const mla_step* step,
                                 const mla_step_tables* tables, void* plan, size_t plan_bytes,
                                 const mla_run_args* args, void* stream) {
  return WithStep(device, step, [&](const Step& parsed) {
    return parsed.PlanAndRun(tables, {static_cast<uint8_t*>(plan), plan_bytes}, args, {stream});
  });
}

mla_status mla_write_rows(mla_device* device, const mla_write_args* args, void* stream) {
  return WithDevice(device, [&](SharedDevice& shared) {
    return mla::c_api::WriteRows(*shared.device, args, {stream});
  });
}

mla_status mla_choose_measure(mla_device* device, const mla_choose_args* args,
                              size_t* workspace_bytes) {
  return WithChoice(device, args, [&](const Choice& parsed) {
    MLA_RETURN_IF_ERROR(CheckNotNull("workspace_bytes", workspace_bytes));
    *workspace_bytes = parsed.workspace_bytes();
    return absl::OkStatus();
  });
}

mla_status mla_choose_rows(mla_device* device, const mla_choose_args* args,
                           const mla_step_tables* tables, void* stream) {
  return WithChoice(device, args, [&](const Choice& parsed) {
    return parsed.Run(*device->shared->device, tables, {stream});
  });
}
