// A query of zeros gives the mean of the rows that it sees. Two items, [0, 2] and [4, 8], with two
// causal query tokens each, must give 0, 1 and 4, 6.
//
// Usage: mean cpu|gfx950-sim, the backends whose memory the host can use.
#include <mla_kernels.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kTokens = 4, kRow = 576, kLatent = 512 };

static void Check(mla_status status) {
  if (status == MLA_OK) return;
  fprintf(stderr, "%s\n", mla_last_error());
  exit(EXIT_FAILURE);
}

static uint16_t Bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return (uint16_t)(bits >> 16);
}

static uint16_t* Tensor(mla_device* device, size_t width) {
  void* address;
  Check(mla_device_allocate(device, kTokens * width * sizeof(uint16_t), &address));
  return memset(address, 0, kTokens * width * sizeof(uint16_t));
}

int main(int argc, char** argv) {
  const mla_device_options device_options = {.struct_size = sizeof(device_options),
                                             .backend = argc > 1 ? argv[1] : "cpu"};
  mla_device* device;
  Check(mla_device_open(&device_options, &device));
  uint16_t* kv = Tensor(device, kRow);
  uint16_t* query = Tensor(device, kRow);
  uint16_t* output = Tensor(device, kLatent);
  const float rows[kTokens] = {0, 2, 4, 8};
  const float expected[kTokens] = {0, 1, 4, 6};
  const int32_t indptr[] = {0, 2, 4};
  for (int i = 0; i < kTokens * kRow; ++i) kv[i] = Bf16(rows[i / kRow]);

  const mla_plan_options plan_options = {.struct_size = sizeof(plan_options),
                                         .kv_format = MLA_KV_BF16,
                                         .heads = 1,
                                         .max_items = 2,
                                         .max_query_tokens = 2};
  const mla_batch batch = {
      .struct_size = sizeof(batch), .items = 2, .qo_indptr = indptr, .kv_indptr = indptr};
  const mla_run_args args = {.struct_size = sizeof(args),
                             .query = query,
                             .output = output,
                             .query_tokens = kTokens,
                             .kv = kv,
                             .kv_rows = kTokens,
                             .softmax_scale = 1.0 / 24};
  mla_plan* plan;
  Check(mla_plan_create(device, &plan_options, &plan));
  Check(mla_plan_update(plan, &batch, NULL));
  Check(mla_plan_run(plan, &args, NULL));

  int wrong = 0;
  for (int i = 0; i < kTokens * kLatent; ++i) {
    wrong += output[i] != Bf16(expected[i / kLatent]);
  }
  printf("libmla_kernels %s: %d wrong values\n", mla_version(), wrong);
  mla_device_close(device);
  mla_plan_destroy(plan);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
