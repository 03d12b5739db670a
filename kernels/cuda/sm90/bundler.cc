#include "kernels/cuda/sm90/bundler.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "kernels/cuda/owned.h"
#include "kernels/cuda/sm90/launch.h"

namespace mla::sm90 {

// A copy of all that a launch points to.
struct HeldLaunch {
  // A graph serves any launches that differ from its own only in their sizes and parameters. Its
  // launches run in order even on different streams, so each stream has its own.
  bool SharesGraphWith(const HeldLaunch& other) const {
    return kernel == other.kernel && config.stream == other.config.stream &&
           attribute.id == other.attribute.id &&
           std::ranges::equal(attribute.val.pad, other.attribute.val.pad);
  }

  // It points into this launch.
  cudaKernelNodeParams Node() {
    std::ranges::transform(parameters, addresses, [](auto& bytes) { return &bytes; });
    return {const_cast<void*>(kernel), config.gridDim, config.blockDim,
            static_cast<unsigned>(config.dynamicSmemBytes), addresses};
  }

  const void* kernel;
  cudaLaunchConfig_t config;
  cudaLaunchAttribute attribute;
  std::byte parameters[kMaxParameters][kMaxParameterBytes];
  void* addresses[kMaxParameters];
};

// It is built node by node, because a capture would make other threads' synchronising fail.
struct Bundler::Graph {
  cudaError_t Make() {
    cudaGraph_t created = nullptr;
    cudaError_t error = cudaGraphCreate(&created, 0);
    graph.reset(created);
    for (HeldLaunch& launch : launches) {
      if (error == cudaSuccess) error = Add(launch);
    }
    cudaGraphExec_t made = nullptr;
    if (error == cudaSuccess) error = cudaGraphInstantiate(&made, created, 0);
    executable.reset(made);
    return error;
  }

  cudaError_t Add(HeldLaunch& launch) {
    const cudaKernelNodeParams described = launch.Node();
    cudaGraphNode_t& node = nodes.emplace_back();
    cudaError_t error = cudaGraphAddKernelNode(&node, graph.get(), nullptr, 0, &described);
    if (error != cudaSuccess) return error;
    cudaGraphEdgeData edge = {};
    const cudaLaunchAttribute& attribute = launch.attribute;
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
      edge.type = cudaGraphDependencyTypeProgrammatic;
    } else if (attribute.id != cudaLaunchAttributeIgnore) {
      error = cudaGraphKernelNodeSetAttribute(node, attribute.id, &attribute.val);
    }
    if (error != cudaSuccess || nodes.size() == 1) return error;
#if CUDART_VERSION >= 13000
    return cudaGraphAddDependencies(graph.get(), &node - 1, &node, &edge, 1);
#else
    return cudaGraphAddDependencies_v2(graph.get(), &node - 1, &node, &edge, 1);
#endif
  }

  std::vector<HeldLaunch> launches;
  std::vector<cudaGraphNode_t> nodes;
  Owned<cudaGraph_t> graph{nullptr, cudaGraphDestroy};  // It owns the nodes.
  Owned<cudaGraphExec_t> executable{nullptr, cudaGraphExecDestroy};
};

namespace {

constexpr size_t kMaxGraphs = 64;

thread_local std::vector<HeldLaunch>* holder = nullptr;

}  // namespace

cudaError_t LaunchOrHold(const cudaLaunchConfig_t& config, const void* kernel,
                         std::initializer_list<std::span<const std::byte>> parameters) {
  HeldLaunch launch = {.kernel = kernel, .config = config};
  if (config.numAttrs > 1) return cudaErrorInvalidValue;
  if (config.numAttrs == 1) launch.attribute = *config.attrs;
  for (auto* to = launch.parameters; const auto from : parameters) {
    std::ranges::copy(from, *to++);
  }
  if (holder == nullptr) return cudaLaunchKernelExC(&config, kernel, launch.Node().kernelParams);
  holder->push_back(launch);
  return cudaSuccess;
}

Bundler::Bundler() = default;
Bundler::~Bundler() = default;

cudaError_t Bundler::Queue(absl::FunctionRef<void()> work) {
  held_.clear();
  holder = &held_;
  const absl::Cleanup release = [] { holder = nullptr; };
  work();
  if (held_.empty()) return cudaSuccess;
  auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return std::ranges::equal(graph.launches, held_, &HeldLaunch::SharesGraphWith);
  });
  if (found == graphs_.end()) {
    Graph made = {held_};
    if (const cudaError_t error = made.Make(); error != cudaSuccess) return error;
    if (graphs_.size() == kMaxGraphs) graphs_.erase(graphs_.begin());
    found = graphs_.insert(graphs_.end(), std::move(made));
  }
  // Launches of the graph that are still queued keep their own parameters.
  for (size_t i = 0; HeldLaunch& launch : held_) {
    const cudaKernelNodeParams node = launch.Node();
    const cudaError_t error =
        cudaGraphExecKernelNodeSetParams(found->executable.get(), found->nodes[i++], &node);
    if (error != cudaSuccess) return error;
  }
  return cudaGraphLaunch(found->executable.get(), held_[0].config.stream);
}

}  // namespace mla::sm90
