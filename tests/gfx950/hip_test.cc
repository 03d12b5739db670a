// The host code, against the installed HIP runtime and against runtimes that fail.
#include <filesystem>

#include "kernels/device_memory.h"
#include "kernels/hip/open.h"
#include "tests/gfx950/fixtures.h"

namespace mla::gfx950 {
namespace {

// The build needs HIP's headers, and their package brings the library.
TEST(Hip, EverySymbolResolvesInTheInstalledRuntime) {
  const absl::StatusOr<HipApi> api = LoadHip();
  ASSERT_TRUE(api.ok()) << api.status();
#define MLA_EXPECT_BOUND(name) EXPECT_TRUE(api->name) << #name;
  MLA_HIP_FUNCTIONS(MLA_EXPECT_BOUND)
  MLA_EXPECT_BOUND(get_identity)
#undef MLA_EXPECT_BOUND
  EXPECT_THAT(api->hipGetErrorString(hipErrorOutOfMemory), ::testing::ContainsRegex("[Mm]emory"));
}

TEST(Hip, AMachineWithNoAmdGpuIsToldSo) {
  if (std::filesystem::exists("/dev/kfd")) GTEST_SKIP() << "this machine has an AMD GPU driver";
  const absl::Status status = hip::OpenDevice({}).status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(MessageOf(status),
              HasSubstr("finds no AMD GPU; it needs ROCm 7 and access to /dev/kfd"));
}

TEST(Hip, AMissingOrIncompleteRuntimeIsNamed) {
  const absl::Status missing = LoadHip(std::array{"libamdhip64.so.0"}).status();
  EXPECT_TRUE(absl::IsUnavailable(missing));
  EXPECT_THAT(MessageOf(missing), HasSubstr("no HIP runtime (libamdhip64.so.0"));
  EXPECT_EQ(LoadHip(std::array{"libm.so.6"}).status(),
            absl::UnavailableError("libm.so.6 has no hipGetErrorString"));
}

TEST(Hip, AnotherArchitectureIsRefusedByName) {
  for (const std::string name : {"gfx942", "gfx90a", "gfx1100", "gfx9500"}) {
    const absl::Status status =
        Gfx950Device::Create(model::SimulateHip({.architecture = name + ":xnack-"}), "hip", "")
            .status();
    EXPECT_TRUE(absl::IsUnavailable(status));
    EXPECT_THAT(MessageOf(status), HasSubstr("is a " + name + ", but the kernels are for gfx950"));
  }
}

// Makes every call that can fail, apart from those that release something.
absl::Status UseEverything(const HipApi& api) {
  std::array<uint8_t, 64> host = {};  // Outlives a copy whose wait fails.
  MLA_ASSIGN_OR_RETURN(const auto device, Gfx950Device::Create(hip::OnGpu(api, 0), "hip", ""));
  const Stream stream = device->stream();
  MLA_RETURN_IF_ERROR(device->FreeBytes().status());
  MLA_RETURN_IF_ERROR(device->Allocate(Memory::kPinned, 64).status());
  MLA_RETURN_IF_ERROR(device->Pin(host).status());
  MLA_ASSIGN_OR_RETURN(const Buffer buffer, AllocatePoisoned(*device, 64));
  MLA_RETURN_IF_ERROR(device->CopyToHost(stream, host.data(), buffer.get(), 64));
  MLA_RETURN_IF_ERROR(device->Synchronize(stream));
  MLA_ASSIGN_OR_RETURN(const auto event, device->CreateEvent());
  MLA_RETURN_IF_ERROR(event->Record(stream));
  MLA_RETURN_IF_ERROR(event->Precede(device->copy_streams()->out));
  MLA_RETURN_IF_ERROR(event->Wait());
  MLA_RETURN_IF_ERROR(event->Done().status());
  MLA_RETURN_IF_ERROR(event->SecondsSince(*event).status());
  MLA_RETURN_IF_ERROR(device->Capturing(stream).status());
  MLA_ASSIGN_OR_RETURN(const Device::Work replay, device->Capture(stream, [&] {
    return device->StreamRead(stream, buffer.get(), 64);
  }));
  return replay();
}

template <typename... Arguments>
void Spoil(std::function<hipError_t(Arguments...)>& function) {
  function = [](Arguments...) { return hipErrorUnknown; };
}

void Spoil(std::function<const char*(hipError_t)>& /*cannot_fail*/) {}

TEST(Hip, EveryErrorBecomesAStatus) {
  ASSERT_EQ(UseEverything(model::SimulateHip({})), absl::OkStatus());
  const auto check = [](const std::string& name, auto member) {
    HipApi api = model::SimulateHip({});
    Spoil(api.*member);
    const std::string message = MessageOf(UseEverything(api));
    // A destructor has nobody to tell, and the calls about errors have none of their own.
    if (::testing::Value(name, ::testing::ContainsRegex("Free|Destroy|Un|Error"))) return;
    const std::string culprit = name == "hipModuleLaunchKernel" ? "mla_stream_read"
                                : name == "hipSetDevice" ? "hipGetDeviceCount"  // The first call.
                                                         : name;
    EXPECT_THAT(message, HasSubstr(culprit + ": refused by the model (HIP error 999)"));
  };
#define MLA_CHECK(name) check(#name, &HipApi::name);
  MLA_HIP_FUNCTIONS(MLA_CHECK)
  MLA_CHECK(get_identity)
#undef MLA_CHECK
}

TEST(Hip, AKernelsFaultIsReportedByTheCallsAfterIt) {
  const std::unique_ptr<Gfx950Device> device = OpenModel();
  const Buffer buffer = device->Allocate(Memory::kDevice, 64).value();
  EXPECT_EQ(device->StreamRead(device->stream(), buffer.get(), 80), absl::OkStatus());
  const absl::Status status = device->Synchronize(device->stream());
  EXPECT_TRUE(absl::IsInternal(status));
  EXPECT_THAT(MessageOf(status), HasSubstr("mla_stream_read, workgroup 0, thread 4: out-of-range"));
}

TEST(Hip, OnTheModelAStreamSeesAnothersWorkOnlyIfItWaits) {
  for (const bool waits : {true, false}) {
    const std::unique_ptr<Gfx950Device> device = OpenModel();
    const Stream in = device->copy_streams()->in;
    const Buffer buffer = device->Allocate(Memory::kDevice, 1).value();
    const std::unique_ptr<Event> copied = device->CreateEvent().value();
    const uint8_t seven = 7;
    ASSERT_EQ(device->CopyToDevice(in, buffer.get(), &seven, 1), absl::OkStatus());
    ASSERT_EQ(copied->Record(in), absl::OkStatus());
    ASSERT_EQ(waits ? copied->Precede(device->stream()) : absl::OkStatus(), absl::OkStatus());
    // What is queued after the event is not waited for.
    ASSERT_EQ(device->Fill(in, buffer.get(), 8, 1), absl::OkStatus());
    EXPECT_EQ(Download<uint8_t>(*device, buffer.get(), 1).value()[0], waits ? 7 : 0xff);
    ASSERT_EQ(device->Synchronize(in), absl::OkStatus());
    EXPECT_EQ(Download<uint8_t>(*device, buffer.get(), 1).value()[0], 8);
  }
}

TEST(Hip, OnTheModelACopyMayNotLeaveThePinnedMemoryThatItStartsIn) {
  const std::unique_ptr<Gfx950Device> device = OpenModel();
  std::array<uint8_t, 64> host = {};
  const Buffer low = device->Pin(std::span(host).first(32)).value();
  const Buffer high = device->Pin(std::span(host).last(32)).value();
  EXPECT_FALSE(device->Pin(std::span(host).subspan(16, 32)).ok());
  const Buffer allocated = device->Allocate(Memory::kPinned, 32).value();
  const Buffer buffer = device->Allocate(Memory::kDevice, 64).value();
  for (uint8_t* start : {low.get(), allocated.get()}) {
    EXPECT_EQ(device->CopyToDevice(device->stream(), buffer.get(), start, 32), absl::OkStatus());
    EXPECT_FALSE(device->CopyToDevice(device->stream(), buffer.get(), start, 33).ok());
    EXPECT_FALSE(device->CopyToHost(device->stream(), start + 16, buffer.get(), 32).ok());
  }
}

TEST(Hip, TheGpuIsTheThreadsCurrentOne) {
  constexpr int kCurrent = 3;
  HipApi api = model::SimulateHip({});
  api.hipGetDevice = [](int* device) {
    *device = kCurrent;
    return hipSuccess;
  };
  api.get_identity = [](hip::GpuIdentity* identity, int device) {
    *identity =
        device == kCurrent ? hip::GpuIdentity{"Ours", "gfx950"} : hip::GpuIdentity{"", "gfx1036"};
    return hipSuccess;
  };
  api.hipDeviceGetAttribute = [](int* compute_units, hipDeviceAttribute_t, int device) {
    *compute_units = device == kCurrent ? 32 : 2;
    return hipSuccess;
  };
  const auto device = Gfx950Device::Create(api, "hip", "");
  ASSERT_TRUE(device.ok()) << device.status();
  EXPECT_EQ((*device)->info().device_name, "Ours");
  EXPECT_EQ((*device)->Model(kFp8Rows, Precision::kDefault, 16).workers, 32);
}

// The model never gives this answer, since asking is what makes it run the work.
TEST(Hip, AnEventThatIsNotReadyIsNoError) {
  HipApi api = model::SimulateHip({});
  api.hipEventQuery = [](hipEvent_t) { return hipErrorNotReady; };
  const std::unique_ptr<Gfx950Device> device = Gfx950Device::Create(api, "hip", "").value();
  EXPECT_EQ(device->CreateEvent().value()->Done(), absl::StatusOr<bool>(false));
}

TEST(Hip, TheReduceIsLaunchedOnlyForSplitItems) {
  for (const int splits : {1, 3}) {
    HipApi api = model::SimulateHip({});
    int launches = 0;
    api.hipModuleLaunchKernel = [&launches, launch = api.hipModuleLaunchKernel](auto... arguments) {
      ++launches;
      return launch(arguments...);
    };
    test::Problem problem = ProblemFor(ShapeOf(Kernel::mla_attend_fp8_16), {200});
    problem.fixed_splits = splits;
    EXPECT_EQ(Attempt(*Gfx950Device::Create(api, "hip", "").value(), problem), absl::OkStatus());
    EXPECT_EQ(launches, splits == 1 ? 1 : 2);
  }
}

}  // namespace
}  // namespace mla::gfx950
