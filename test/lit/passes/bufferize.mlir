// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --bufferize | FileCheck %s

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">

// CHECK-LABEL: func.func @late_allocation_and_early_free
func.func @late_allocation_and_early_free(%x: !buffer) -> !buffer {
  // CHECK-NEXT: %[[FIRST:.*]] = "host.alloc"
  // CHECK-NEXT: "host.launch"(%arg0, %[[FIRST]])
  // CHECK-NEXT: "host.free"(%arg0)
  // CHECK-NEXT: %[[SECOND:.*]] = "host.alloc"
  // CHECK-NEXT: "host.launch"(%[[FIRST]], %[[SECOND]])
  // CHECK-NEXT: "host.free"(%[[FIRST]])
  // CHECK-NEXT: return %[[SECOND]]
  %second = "host.alloc"() : () -> !buffer
  %first = "host.alloc"() : () -> !buffer
  "host.launch"(%x, %first) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  "host.launch"(%first, %second) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  return %second : !buffer
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">

// Frees that are already there are placed anew.
// CHECK-LABEL: func.func @a_later_use_delays_the_free
func.func @a_later_use_delays_the_free(%x: !buffer) {
  // CHECK-NEXT: "host.launch"
  // CHECK-NEXT: "host.launch"
  // CHECK-NEXT: "host.free"(%arg0)
  "host.launch"(%x) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.free"(%x) : (!buffer) -> ()
  "host.launch"(%x) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!row_buffer = !host.buffer<"1, 1024", "1024, 1", f32, "cpu">

// CHECK-LABEL: func.func @a_view_moves_with_its_source
func.func @a_view_moves_with_its_source(%x: !buffer) -> !row_buffer {
  // CHECK-NEXT: "host.launch"(%arg0)
  // CHECK: %[[WHOLE:.*]] = "host.alloc"
  // CHECK-NEXT: %[[ROW:.*]] = "host.view"(%[[WHOLE]])
  // CHECK-NEXT: "host.free"(%[[WHOLE]])
  // CHECK-NEXT: "host.launch"(%[[ROW]])
  // CHECK-NEXT: return %[[ROW]]
  %whole = "host.alloc"() : () -> !buffer
  %row = "host.view"(%whole) {offset = "0"} : (!buffer) -> !row_buffer
  "host.launch"(%x) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.launch"(%row) {kernel = "k", scalars = ""} : (!row_buffer) -> ()
  return %row : !row_buffer
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">

// CHECK-LABEL: func.func @an_unused_allocation_goes_but_a_call_stays
func.func @an_unused_allocation_goes_but_a_call_stays() {
  // CHECK-NEXT: %[[CALLED:.*]] = "host.call"
  // CHECK-NEXT: "host.free"(%[[CALLED]])
  // CHECK-NEXT: "host.eval"
  // CHECK-NEXT: return
  %unused = "host.alloc"() : () -> !buffer
  %called = "host.call"() {target = "f", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = [-1]} : () -> !buffer
  %size = "host.eval"() {code = "1"} : () -> !host.scalar<"s0">
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

func.func @not_fused(%x: !buffer) {
  // expected-error @below {{must be fused before buffers get their lifetimes}}
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  return
}
