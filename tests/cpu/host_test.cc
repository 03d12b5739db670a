// The CPU device's use of its host: limits, threads, memory and the choice of kernels.
#include "kernels/base/host_limits.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <latch>
#include <map>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/thread_pool.h"

namespace mla::cpu {
namespace {

using testing::HasSubstr;

using Tree = std::map<std::string, std::string>;  // Files' names and texts.

template <typename Result>
Result ReadTree(Result (*read)(const std::filesystem::path&), const Tree& files) {
  const std::filesystem::path root = testing::TempDir() + "cgroups" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const Result result = read(root);
  std::filesystem::remove_all(root);
  return result;
}

HostLimits LimitsOfTree(const Tree& files) { return ReadTree(CgroupLimits, files); }

TEST(NumaBalancingTest, IsOnInEveryModeButZero) {
  const std::string file = "proc/sys/kernel/numa_balancing";
  EXPECT_TRUE(ReadTree(NumaBalancingIsOn, {{file, "1\n"}}));
  EXPECT_TRUE(ReadTree(NumaBalancingIsOn, {{file, "3\n"}}));
  EXPECT_FALSE(ReadTree(NumaBalancingIsOn, {{file, "0\n"}}));
  EXPECT_FALSE(ReadTree(NumaBalancingIsOn, {}));  // A kernel that was built without it.
}

TEST(CgroupTest, Version2TakesTheTightestAncestor) {
  const HostLimits limits = LimitsOfTree({{"proc/self/cgroup", "0::/pod/app\n"},
                                          {"sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                                          {"sys/fs/cgroup/pod/memory.max", "8589934592\n"},
                                          {"sys/fs/cgroup/pod/app/cpu.max", "max 100000\n"},
                                          {"sys/fs/cgroup/pod/app/memory.max", "5000000000\n"},
                                          {"sys/fs/cgroup/other/cpu.max", "1000 100000\n"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.memory_bytes, 5000000000);
}

TEST(CgroupTest, Version1InAContainerThatSeesOnlyItsOwnGroup) {
  const HostLimits limits =
      LimitsOfTree({{"proc/self/cgroup", "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"},
                    {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                    {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                    {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n"}});
  EXPECT_EQ(limits.cores, 1);
  EXPECT_EQ(limits.memory_bytes, 4096);
}

TEST(CgroupTest, NoLimit) {
  const HostLimits limits = LimitsOfTree({{"proc/self/cgroup", "garbage\n3:cpu:/\n"},
                                          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                                          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(limits.cores, HostLimits().cores);
  EXPECT_EQ(limits.memory_bytes, HostLimits().memory_bytes);
}

TEST(CpuDeviceTest, ThreadsFollowTheAffinityMask) {
  std::jthread([] {
    cpu_set_t mask = {};
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ((*cpu::OpenDevice({}))->Model(kFp8Rows, Precision::kDefault, 1).workers, 1);
  });
}

TEST(CpuDeviceTest, RefusesMoreThanMemoryInAll) {
  const auto device = *cpu::OpenDevice({});
  const size_t most = ProcessLimits().memory_bytes / 3 * 2;
  auto first = device->Allocate(Memory::kDevice, most);
  ASSERT_TRUE(first.ok()) << first.status();
  EXPECT_TRUE(absl::IsResourceExhausted(device->Allocate(Memory::kDevice, most).status()));
  first->reset();
  EXPECT_TRUE(device->Allocate(Memory::kDevice, most).ok());
}

TEST(CpuDeviceTest, NamesBadOptions) {
  EXPECT_THAT(
      cpu::OpenDevice({.kernels = "mmx"}).status().ToString(),
      testing::AllOf(HasSubstr("INVALID_ARGUMENT: kernels is \"mmx\""), HasSubstr("portable")));
  EXPECT_THAT(cpu::OpenDevice({.cpu_threads = -1}).status().ToString(),
              HasSubstr("INVALID_ARGUMENT: cpu_threads is -1, expected 0 to 1024"));
}

TEST(ThreadPoolTest, RunsEveryIndexOnce) {
  const auto pool = *ThreadPool::Create(3);
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> runs(round % 17);
    pool->Run(runs.size(), [&](int index, int /*thread*/) { ++runs[index]; });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

TEST(ThreadPoolTest, SleepsWhenIdleAndWakesEveryThread) {
  const auto pool = *ThreadPool::Create(3);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);

  std::latch all_running(3);
  std::vector<int> threads(3);
  pool->Run(3, [&](int index, int thread) {
    threads[index] = thread;
    all_running.arrive_and_wait();
  });
  EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace mla::cpu
