// Stands in for vLLM's oneDNN kernels. vLLM warns once and uses torch's linear layers instead.
#include <torch/all.h>

using Tensor = torch::Tensor;
using Maybe = std::optional<Tensor>;
#define MISSING { TORCH_CHECK(false, "built without oneDNN"); }

void release_dnnl_matmul_handler(int64_t) {}
bool is_onednn_acl_supported() { return false; }
int64_t create_onednn_mm_handler(const Tensor&, int64_t) MISSING
int64_t create_onednn_scaled_mm_handler(const Tensor&, const Tensor&, at::ScalarType, bool, bool, int64_t) MISSING
void onednn_mm(Tensor&, const Tensor&, const Maybe&, const Tensor&) MISSING
void onednn_scaled_mm(Tensor&, const Tensor&, const Tensor&, const Maybe&, const Maybe&, const Maybe&, const Tensor&) MISSING
void static_scaled_int8_quant(Tensor&, const Tensor&, const Tensor&, const Maybe&) MISSING
void dynamic_scaled_int8_quant(Tensor&, const Tensor&, Tensor&, const Maybe&) MISSING
