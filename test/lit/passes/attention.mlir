// RUN: pipeline-opt %s --fold-positions --fuse | FileCheck %s --check-prefix=FUSED
// RUN: pipeline-opt %s --fold-positions --fuse --tile='print=plan' 2>&1 | FileCheck %s --check-prefix=PLAN
// RUN: pipeline-opt %s --emit=ttir | FileCheck %s --check-prefix=TTIR
// RUN: pipeline-opt %s --verify-masks

!scores = !graph.tensor<"4096, 1, 4096", f32>
!row = !graph.tensor<"4096, 1, 1", f32>
!one = !graph.tensor<"", f32>
!sums = !graph.tensor<"4096, 64, 1", f32>
!q = !host.buffer<"4096, 64, 1", "64, 1, 1", bf16, "cpu">
!k = !host.buffer<"1, 64, 4096", "1, 1, 64", bf16, "cpu">
!out = !host.buffer<"4096, 64, 1", "64, 1, 1", f32, "cpu">

// The maximum and the second product each compute the scores, and one kernel keeps one copy.
// FUSED-COUNT-1: "host.launch"
// FUSED-NEXT: return
// FUSED: "kern.contract"{{.*}}scores = true
// FUSED-NOT: scores = true

// One loop ends at the diagonal, and rescales the product as the maximum rises.
// PLAN: loop counter{{[0-9]+}} from 0 to {{.*}}program0
// PLAN: rescale
// PLAN: carry {{.*}} (kern.contract)
// PLAN-NOT: loop counter

// The tiles before the diagonal have no mask. The mask's falling positions are disguised.
// TTIR: "tt.dot"
// TTIR-NOT: arith.select
// TTIR: tt.num_stages
// TTIR: arith.xori
// TTIR: arith.select
func.func @main(%a: !q, %b: !k, %c: !k, %d: !out) {
  %q = "graph.read"(%a) : (!q) -> !graph.tensor<"4096, 64, 1", bf16>
  %k = "graph.read"(%b) : (!k) -> !graph.tensor<"1, 64, 4096", bf16>
  %v = "graph.read"(%c) : (!k) -> !graph.tensor<"1, 64, 4096", bf16>
  %s = "graph.scores"(%q, %k) {dims = [1], precision = "ieee"}
      : (!graph.tensor<"4096, 64, 1", bf16>, !graph.tensor<"1, 64, 4096", bf16>) -> !scores
  %ahead = "graph.iota"() {map = "d2 - d0"} : () -> !graph.tensor<"4096, 1, 4096", i64>
  %zero = "graph.constant"() {value = 0} : () -> !graph.tensor<"", i64>
  %kept = "graph.pointwise"(%ahead, %zero) {fn = "le"}
      : (!graph.tensor<"4096, 1, 4096", i64>, !graph.tensor<"", i64>) -> !graph.tensor<"4096, 1, 4096", i1>
  %hidden = "graph.constant"() {value = 0xFFF0000000000000 : f64} : () -> !one
  %x = "graph.pointwise"(%kept, %s, %hidden) {fn = "select"}
      : (!graph.tensor<"4096, 1, 4096", i1>, !scores, !one) -> !scores
  %top = "graph.reduce"(%x) {kind = "max", dims = [2]} : (!scores) -> !row
  %floor = "graph.constant"() {value = -1.0e38} : () -> !one
  %shift = "graph.pointwise"(%top, %floor) {fn = "max"} : (!row, !one) -> !row
  %below = "graph.pointwise"(%x, %shift) {fn = "sub"} : (!scores, !row) -> !scores
  %e = "graph.pointwise"(%below) {fn = "exp"} : (!scores) -> !scores
  %p = "graph.pointwise"(%e) {fn = "cast"} : (!scores) -> !graph.tensor<"4096, 1, 4096", bf16>
  %o = "graph.contract"(%p, %v) {dims = [2], precision = "ieee"}
      : (!graph.tensor<"4096, 1, 4096", bf16>, !graph.tensor<"1, 64, 4096", bf16>) -> !sums
  "graph.write"(%d, %o) : (!out, !sums) -> ()
  return
}
