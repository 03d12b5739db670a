// The host code, against the installed HIP runtime and against runtimes that fail.
#include <dlfcn.h>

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
  const absl::Status missing = LoadHip({"libamdhip64.so.0", "/dev/null"}).status();
  EXPECT_TRUE(absl::IsUnavailable(missing));
  EXPECT_THAT(MessageOf(missing), HasSubstr("no HIP runtime (libamdhip64.so.0"));
  EXPECT_THAT(MessageOf(missing), HasSubstr("; /dev/null: "));
  EXPECT_EQ(LoadHip({"libm.so.6"}).status(),
            absl::UnavailableError("libm.so.6 has no hipGetErrorString"));
}

// A copy of another library stands for the runtime that a wheel has brought under a name of its
// own.
TEST(Hip, ARuntimeThatIsLoadedAlreadyComesFirst) {
  Dl_info other = {};
  ASSERT_NE(dladdr(dlsym(RTLD_DEFAULT, "cos"), &other), 0);
  const std::string path = absl::StrCat(::testing::TempDir(), "libamdhip64-", getpid(), ".so");
  std::filesystem::copy_file(other.dli_fname, path);
  void* loaded = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::filesystem::remove(path);
  ASSERT_NE(loaded, nullptr) << dlerror();
  const std::vector<std::string> libraries = hip::HipLibraries();
  EXPECT_LT(std::ranges::find(libraries, path), std::ranges::find(libraries, "libamdhip64.so.7"));
  EXPECT_EQ(LoadHip({path}).status(), absl::UnavailableError(path + " has no hipGetErrorString"));
  dlclose(loaded);
  dlclose(loaded);  // LoadHip opened it too.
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

std::unique_ptr<Gfx950Device> OpenWith(int compute_units) {
  return Gfx950Device::Create(model::SimulateHip({.compute_units = compute_units}), "hip", "")
      .value();
}

TEST(Hip, ACardGuessesItsCostsUntilEachKernelIsGivenItsOwn) {
  HipApi api = model::SimulateHip({});
  api.simulated = false;
  const std::unique_ptr<Gfx950Device> device = Gfx950Device::Create(api, "hip", "").value();
  EXPECT_TRUE(device->info().capabilities.guesses_costs);
  EXPECT_FALSE(OpenModel()->info().capabilities.guesses_costs);

  KernelModel measured = device->Model(kFp8Rows, Precision::kDefault, 16);
  measured.tile_ns = 7;
  device->SetModel(kFp8Rows, Precision::kDefault, measured);
  EXPECT_EQ(device->Model(kFp8Rows.Paged(16), Precision::kDefault, 3), measured);
  EXPECT_NE(device->Model(kFp8Rows, Precision::kDefault, 64).tile_ns, 7);
  EXPECT_NE(device->Model(kFp8Rows, Precision::kFp8, 16).tile_ns, 7);
  EXPECT_NE(device->Model(kBf16Rows, Precision::kDefault, 16).tile_ns, 7);
  ASSERT_TRUE(device->FallBack("for a test"));
  EXPECT_NE(device->Model(kFp8Rows, Precision::kDefault, 16).tile_ns, 7);
}

// In CPX mode, a GPU is one of the card's eight chiplets.
TEST(Hip, PlansFillAnEighthOfACardEvenly) {
  const std::unique_ptr<Gfx950Device> device = OpenWith(32);
  for (const RowLayout& layout : kRowLayouts) {
    for (const auto& [batch, rows, queries] : {std::array{1, 131072, 16},
                                               {4, 8192, 16},
                                               {50, 8192, 16},
                                               {256, 1024, 16},
                                               {9, 8192, 256}}) {
      const KernelModel model = device->Model(layout, Precision::kDefault, queries);
      Plan plan;
      PlanSplits(std::vector<PlanItem>(batch, {{}, rows, queries}), model, plan);
      EXPECT_LE(plan.worker_count, model.workers);
      EXPECT_LE(plan.partial_count, MaxPartials(model));
      const double fair_rows = 1.0 * batch * rows * queries / model.group_queries / model.workers;
      for (int32_t worker = 0; worker < plan.worker_count; ++worker) {
        int32_t own_rows = 0;
        for (int32_t at = worker; at != kNoSplit; at = plan.splits[at].next) {
          own_rows += plan.splits[at].row_end - plan.splits[at].row_begin;
        }
        ASSERT_LE(own_rows, 1.15 * fair_rows) << batch << " x " << rows << " x " << queries;
      }
    }
  }
}

TEST(Hip, NeitherAPartitionNorMeasuredCostsChangeAnInvariantPlansBits) {
  test::Problem problem = {.format = KvFormat::kFp8,
                           .heads = 2,
                           .items = {test::NormalItem(KvFormat::kFp8, 1500, 2, 1, 1)},
                           .output_type = OutputType::kF32,
                           .mode = PlanMode::kBatchInvariant};
  const std::unique_ptr<Gfx950Device> partition = OpenWith(32);
  KernelModel measured = partition->Model(kFp8Rows, Precision::kDefault, 2);
  measured.split_ns = measured.merge_ns = 1'000'000;
  partition->SetModel(kFp8Rows, Precision::kDefault, measured);
  const reference::Answer answer = test::Solve(*partition, problem).value();
  EXPECT_TRUE(test::IsAccurate(answer, test::Expected(problem)));
  EXPECT_TRUE(answer.output == test::Solve(*OpenWith(256), problem)->output);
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
