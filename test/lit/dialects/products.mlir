// RUN: pipeline-opt %s --split-input-file --verify-diagnostics

func.func @narrow_sums(%a: !graph.tensor<"4, 8, 1", f16>, %b: !graph.tensor<"1, 8, 2", f16>) {
  // expected-error @+1 {{expects a result of type f32}}
  %p = "graph.contract"(%a, %b) {dims = [1], precision = "ieee"} : (!graph.tensor<"4, 8, 1", f16>, !graph.tensor<"1, 8, 2", f16>) -> !graph.tensor<"4, 1, 2", f16>
  return
}

// -----

func.func @one_sided(%a: !graph.tensor<"4, 8, 1", f16>, %b: !graph.tensor<"1, 8, 2", f16>) {
  // expected-error @+1 {{expects rising dimensions that both operands have}}
  %p = "graph.contract"(%a, %b) {dims = [0], precision = "ieee"} : (!graph.tensor<"4, 8, 1", f16>, !graph.tensor<"1, 8, 2", f16>) -> !graph.tensor<"1, 8, 2", f32>
  return
}

// -----

func.func @too_short(%a: tensor<16x8xf16>, %b: tensor<8x16xf16>, %c: tensor<16x16xf32>) {
  // expected-error @+1 {{expects at least 16 lanes to sum over}}
  %p = "tt.dot"(%a, %b, %c) : (tensor<16x8xf16>, tensor<8x16xf16>, tensor<16x16xf32>) -> tensor<16x16xf32>
  return
}
