// RUN: pipeline-opt %s --fuse=remarks=true --tile=remarks=true --cse --peel \
// RUN:   --eliminate-masks=remarks=true | FileCheck %s

!buffer = !host.buffer<"1024, 1000", "1000, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1000", f32>
!column = !graph.tensor<"1024, 1", f32>

// The epilogue needs the sum of another row.
// CHECK: apart = [{kernel = "kernel_1", reason = "one touches elements that other programs of the other write"}]
// CHECK-SAME: condition = "program0 < 1024", {{[^}]*}}removed = true}
// CHECK-SAME: condition = "lane0 < 1000", {{[^}]*}}reason = "some lanes of each tile lie outside", removed = false}
// CHECK-SAME: access = "select", {{[^}]*}}removed = true}
// CHECK-SAME: schedule = "1024 spread over programs, 1 to each; 1000 held in 1024 lanes; {{.}} warps"
func.func @main(%x: !buffer, %y: !buffer) {
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %sum = "graph.reduce"(%a) {dims = [1], kind = "sum"} : (!matrix) -> !column
  %flipped = "graph.view"(%sum) {map = "1023 - d0, 0"} : (!column) -> !column
  %b = "graph.pointwise"(%a, %flipped) {fn = "add"} : (!matrix, !column) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  return
}
