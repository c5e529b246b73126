// RUN: pipeline-opt %s --fuse=print=anchors -o /dev/null 2>&1 | FileCheck %s

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!row = !host.buffer<"4096, 1", "1, 1", f32, "cpu">
!column = !host.buffer<"1, 4096", "4096, 1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>
!rows = !graph.tensor<"4096, 1", f32>
!columns = !graph.tensor<"1, 4096", f32>
!small = !host.buffer<"60", "1", f32, "cpu">
!vector = !graph.tensor<"60", f32>

// CHECK-LABEL: @cheap_values_are_recomputed
// CHECK-NEXT: %1 (neg) is recomputed
// CHECK-NEXT: %2 (result) is an anchor: a reduction, a scan or a product gives it
func.func @cheap_values_are_recomputed(%x: !buffer, %y: !buffer, %r: !row) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.pointwise"(%0) {fn = "neg"} : (!matrix) -> !matrix
  %2 = "graph.reduce"(%1) {dims = [1], kind = "sum"} : (!matrix) -> !rows
  "graph.write"(%r, %2) : (!row, !rows) -> ()
  "graph.write"(%y, %1) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @costly_value_with_two_users
// CHECK-NEXT: %1 (sin) is recomputed
// CHECK-NEXT: %2 (tan) is an anchor: several users would each spend more
func.func @costly_value_with_two_users(%x: !buffer, %y: !buffer) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.pointwise"(%0) {fn = "sin"} : (!matrix) -> !matrix
  %2 = "graph.pointwise"(%1) {fn = "tan"} : (!matrix) -> !matrix
  %3 = "graph.view"(%2) {map = "d1, d0"} : (!matrix) -> !matrix
  %4 = "graph.pointwise"(%2, %3) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%y, %4) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @costly_value_that_is_broadcast
// CHECK: %2 (tan) is an anchor: its users would compute each element many times
func.func @costly_value_that_is_broadcast(%x: !buffer, %c: !column, %y: !buffer) {
  %0 = "graph.read"(%c) : (!column) -> !columns
  %1 = "graph.pointwise"(%0) {fn = "sin"} : (!columns) -> !columns
  %2 = "graph.pointwise"(%1) {fn = "tan"} : (!columns) -> !columns
  %3 = "graph.read"(%x) : (!buffer) -> !matrix
  %4 = "graph.pointwise"(%3, %2) {fn = "add"} : (!matrix, !columns) -> !matrix
  "graph.write"(%y, %4) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @swap
// CHECK-NEXT: %0 (read) is an anchor: what it reads is overwritten before its last use
func.func @swap(%x: !buffer, %y: !buffer) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.read"(%y) : (!buffer) -> !matrix
  "graph.write"(%x, %1) : (!buffer, !matrix) -> ()
  "graph.write"(%y, %0) : (!buffer, !matrix) -> ()
  return
}

// CHECK-LABEL: @iterated_stencil
// CHECK-NEXT: %1 (neg) is an anchor: its copies in one nest would multiply
// CHECK-NOT: is an anchor
func.func @iterated_stencil(%x: !small, %y: !small) {
  %0 = "graph.read"(%x) : (!small) -> !vector
  %1 = "graph.pointwise"(%0) {fn = "neg"} : (!vector) -> !vector
  %2 = "graph.view"(%1) {map = "(d0 + 1) % 60"} : (!vector) -> !vector
  %3 = "graph.pointwise"(%1, %2) {fn = "add"} : (!vector, !vector) -> !vector
  %4 = "graph.view"(%3) {map = "(d0 + 1) % 60"} : (!vector) -> !vector
  %5 = "graph.pointwise"(%3, %4) {fn = "add"} : (!vector, !vector) -> !vector
  %6 = "graph.view"(%5) {map = "(d0 + 1) % 60"} : (!vector) -> !vector
  %7 = "graph.pointwise"(%5, %6) {fn = "add"} : (!vector, !vector) -> !vector
  %8 = "graph.view"(%7) {map = "(d0 + 1) % 60"} : (!vector) -> !vector
  %9 = "graph.pointwise"(%7, %8) {fn = "add"} : (!vector, !vector) -> !vector
  %10 = "graph.view"(%9) {map = "(d0 + 1) % 60"} : (!vector) -> !vector
  %11 = "graph.pointwise"(%9, %10) {fn = "add"} : (!vector, !vector) -> !vector
  "graph.write"(%y, %11) : (!small, !vector) -> ()
  return
}

// CHECK-LABEL: @repeated_shuffle
// CHECK: (view) is an anchor: a chain of views has made its index too long
func.func @repeated_shuffle(%x: !small, %y: !small) {
  %0 = "graph.read"(%x) : (!small) -> !vector
  %1 = "graph.view"(%0) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %2 = "graph.view"(%1) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %3 = "graph.view"(%2) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %4 = "graph.view"(%3) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %5 = "graph.view"(%4) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %6 = "graph.view"(%5) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %7 = "graph.view"(%6) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %8 = "graph.view"(%7) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  %9 = "graph.view"(%8) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  "graph.write"(%y, %9) : (!small, !vector) -> ()
  return
}
