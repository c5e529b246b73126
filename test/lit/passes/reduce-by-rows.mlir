// RUN: pipeline-opt %s --reduce-by-rows | FileCheck %s

!buffer = !host.buffer<"64, 1000", "1000, 1", f32, "cpu">
!all = !graph.tensor<"64, 1000", f32>
!rows = !graph.tensor<"64, 1", f32>
!one = !graph.tensor<"1, 1", f32>

// CHECK-LABEL: func @after_a_statistic_of_each_row
// CHECK: %[[Y:.*]] = "graph.pointwise"
// CHECK-NEXT: %[[R:.*]] = "graph.reduce"(%[[Y]]) {dims = [1], kind = "sum"}
// CHECK-NEXT: "graph.reduce"(%[[R]]) {dims = [0], kind = "sum"}
// CHECK-NEXT: "graph.reduce"(%0) {dims = [0, 1], kind = "sum"}
func.func @after_a_statistic_of_each_row(%p: !buffer) {
  %x = "graph.read"(%p) : (!buffer) -> !all
  %m = "graph.reduce"(%x) {dims = [1], kind = "max"} : (!all) -> !rows
  %y = "graph.pointwise"(%x, %m) {fn = "sub"} : (!all, !rows) -> !all
  %s = "graph.reduce"(%y) {dims = [0, 1], kind = "sum"} : (!all) -> !one
  %plain = "graph.reduce"(%x) {dims = [0, 1], kind = "sum"} : (!all) -> !one
  return
}
