// RUN: pipeline-opt %s --pass-pipeline='builtin.module(fuse,overwrite-inputs{least-bytes=256})' | FileCheck %s
// RUN: pipeline-opt %s --fuse --overwrite-inputs | FileCheck %s --check-prefix=SMALL

// SMALL-NOT: _over_

!buffer = !host.buffer<"64", "1", f32, "cpu">
!tensor = !graph.tensor<"64", f32>
!square = !host.buffer<"8, 8", "8, 1", f32, "cpu">
!rows = !graph.tensor<"8, 8", f32>

// CHECK-LABEL: func @dead_result_of_a_library
// CHECK: %[[Y:.*]] = "host.call"
// CHECK-NEXT: "host.launch"(%[[Y]]) {kernel = "{{.*}}_1_over_0"
// CHECK-NEXT: return %[[Y]]
func.func @dead_result_of_a_library(%x: !buffer) -> (!buffer) {
  %y = "host.call"(%x) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "neg"} : (!tensor) -> !tensor
  %z = "host.alloc"() : () -> !buffer
  "graph.write"(%z, %b) : (!buffer, !tensor) -> ()
  return %z : !buffer
}

// CHECK-LABEL: func @input_that_is_returned
// CHECK: %[[Z:.*]] = "host.alloc"
// CHECK: return %[[Z]]
func.func @input_that_is_returned(%x: !buffer) -> (!buffer, !buffer) {
  %y = "host.call"(%x) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "neg"} : (!tensor) -> !tensor
  %z = "host.alloc"() : () -> !buffer
  "graph.write"(%z, %b) : (!buffer, !tensor) -> ()
  return %z, %y : !buffer, !buffer
}

// CHECK-LABEL: func @result_of_a_users_op
// CHECK: %[[Z:.*]] = "host.alloc"
// CHECK: return %[[Z]]
func.func @result_of_a_users_op(%x: !buffer) -> (!buffer) {
  %y = "host.call"(%x) {target = "own.op.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "neg"} : (!tensor) -> !tensor
  %z = "host.alloc"() : () -> !buffer
  "graph.write"(%z, %b) : (!buffer, !tensor) -> ()
  return %z : !buffer
}

// CHECK-LABEL: func @input_read_at_another_address
// CHECK: %[[Z:.*]] = "host.alloc"
// CHECK: return %[[Z]]
func.func @input_read_at_another_address(%x: !buffer) -> (!buffer) {
  %y = "host.call"(%x) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.view"(%a) {map = "63 - d0"} : (!tensor) -> !tensor
  %z = "host.alloc"() : () -> !buffer
  "graph.write"(%z, %b) : (!buffer, !tensor) -> ()
  return %z : !buffer
}

// CHECK-LABEL: func @argument
// CHECK: %[[Z:.*]] = "host.alloc"
// CHECK: return %[[Z]]
func.func @argument(%x: !buffer) -> (!buffer) {
  %a = "graph.read"(%x) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "neg"} : (!tensor) -> !tensor
  %z = "host.alloc"() : () -> !buffer
  "graph.write"(%z, %b) : (!buffer, !tensor) -> ()
  return %z : !buffer
}

// CHECK-LABEL: func @result_of_another_shape
// CHECK: %[[Y:.*]] = "host.call"
// CHECK-NEXT: "host.launch"(%[[Y]]) {kernel = "{{.*}}_1_over_0"
// CHECK-NEXT: %[[Z:.*]] = "host.view"(%[[Y]]) {{.*}} -> !host.buffer<"8, 8", "8, 1"
// CHECK-NEXT: %[[V:.*]] = "host.view"(%[[Y]]) {offset = "56"}
// CHECK-NEXT: "host.call"(%[[Z]], %[[V]])
func.func @result_of_another_shape(%x: !buffer) -> (!buffer) {
  %y = "host.call"(%x) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.view"(%a) {map = "8*d0 + d1"} : (!tensor) -> !rows
  %c = "graph.pointwise"(%b) {fn = "neg"} : (!rows) -> !rows
  %z = "host.alloc"() : () -> !square
  "graph.write"(%z, %c) : (!square, !rows) -> ()
  %v = "host.view"(%z) {offset = "56"} : (!square) -> !host.buffer<"8", "1", f32, "cpu">
  %w = "host.call"(%z, %v) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!square, !host.buffer<"8", "1", f32, "cpu">) -> !buffer
  return %w : !buffer
}

// CHECK-LABEL: func @returned_result_of_another_shape
// CHECK: %[[Z:.*]] = "host.alloc"
// CHECK: return %[[Z]]
func.func @returned_result_of_another_shape(%x: !buffer) -> (!square) {
  %y = "host.call"(%x) {target = "aten.mv.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %a = "graph.read"(%y) : (!buffer) -> !tensor
  %b = "graph.view"(%a) {map = "8*d0 + d1"} : (!tensor) -> !rows
  %c = "graph.pointwise"(%b) {fn = "neg"} : (!rows) -> !rows
  %z = "host.alloc"() : () -> !square
  "graph.write"(%z, %c) : (!square, !rows) -> ()
  return %z : !square
}
