// RUN: pipeline-opt %s --fuse=print=nests -o /dev/null 2>&1 | FileCheck %s

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!row = !host.buffer<"4096, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>
!rows = !graph.tensor<"4096, 1", f32>
!small = !host.buffer<"60", "1", f32, "cpu">
!vector = !graph.tensor<"60", f32>

// CHECK-LABEL: @one_nest_for_each_anchor_and_write
// CHECK-NEXT: nest 0 over x0 < 4096, x1 < 4096
// CHECK-NEXT: t0 = load %arg0 [x0*4096 + x1] : f32
// CHECK-NEXT: t1 = reduce sum {x1} t0
// CHECK-NEXT: t2 = result 0 t1 : f32
// CHECK-NEXT: t3 = define %1 [x0, 0] t2 : f32
// CHECK-NEXT: nest 1 over x0 < 4096
// CHECK-NEXT: t0 = fetch %1 [x0, 0] : f32
// CHECK-NEXT: t1 = store %arg1 [x0] {x0} unique t0 : f32
func.func @one_nest_for_each_anchor_and_write(%x: !buffer, %r: !row) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.reduce"(%0) {dims = [1], kind = "sum"} : (!matrix) -> !rows
  "graph.write"(%r, %1) : (!row, !rows) -> ()
  return
}

// CHECK-LABEL: @an_axis_is_cut_to_remove_a_division
// CHECK-NEXT: nest 0 over x0 < 10, x1 < 6
// CHECK-NEXT: t0 = load %arg0 [x0 + x1*10] : f32
func.func @an_axis_is_cut_to_remove_a_division(%x: !small, %y: !small) {
  %0 = "graph.read"(%x) : (!small) -> !vector
  %1 = "graph.view"(%0) {map = "d0 % 6 * 10 + d0 // 6"} : (!vector) -> !vector
  "graph.write"(%y, %1) : (!small, !vector) -> ()
  return
}

// CHECK-LABEL: @a_pad_masks_its_load
// CHECK: t1 = guard [x0 - 2] : i1
// CHECK-NEXT: t2 = load %arg0 [x0 - 2] if t1 : f32
// CHECK-NEXT: t3 = pointwise select t1 t2 t0 : f32
func.func @a_pad_masks_its_load(%x: !small, %y: !small) {
  %0 = "graph.read"(%x) : (!small) -> !vector
  %1 = "graph.constant"() {value = 0.0} : () -> !graph.tensor<"", f32>
  %2 = "graph.pad"(%0, %1) {map = "d0 - 2"} : (!vector, !graph.tensor<"", f32>) -> !vector
  "graph.write"(%y, %2) : (!small, !vector) -> ()
  return
}

// CHECK-LABEL: @a_sum_of_everything_is_split
// CHECK-NEXT: nest 0 over x0 < 4096, x1 < 4096, in parts along {x0, x1}
// CHECK: define %[[PARTS:parts[0-9]+]] [part, 0, 0]
// CHECK-NEXT: nest 1 over x0 < parts_1
// CHECK-NEXT: fetch %[[PARTS]] [x0, 0, 0]
func.func @a_sum_of_everything_is_split(%x: !buffer, %s: !host.buffer<"1, 1", "1, 1", f32, "cpu">) {
  %0 = "graph.read"(%x) : (!buffer) -> !matrix
  %1 = "graph.reduce"(%0) {dims = [0, 1], kind = "sum"} : (!matrix) -> !graph.tensor<"1, 1", f32>
  "graph.write"(%s, %1) : (!host.buffer<"1, 1", "1, 1", f32, "cpu">, !graph.tensor<"1, 1", f32>) -> ()
  return
}
