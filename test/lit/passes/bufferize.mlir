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

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">

// CHECK-LABEL: func.func @two_buffers_serve_a_chain
func.func @two_buffers_serve_a_chain() -> !buffer {
  // CHECK: %[[A:.*]] = "host.alloc"
  // CHECK: %[[B:.*]] = "host.alloc"
  // CHECK-NEXT: "host.launch"(%[[A]], %[[B]])
  // CHECK-NEXT: "host.launch"(%[[B]], %[[A]])
  // CHECK-NEXT: "host.launch"(%[[A]], %[[B]])
  // CHECK-NEXT: "host.free"(%[[A]])
  // CHECK-NEXT: return %[[B]]
  %a = "host.alloc"() : () -> !buffer
  %b = "host.alloc"() : () -> !buffer
  %c = "host.alloc"() : () -> !buffer
  %d = "host.alloc"() : () -> !buffer
  "host.launch"(%a) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.launch"(%a, %b) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  "host.launch"(%b, %c) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  "host.launch"(%c, %d) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  return %d : !buffer
}

// CHECK-LABEL: func.func @no_reuse_of_what_may_be_kept
func.func @no_reuse_of_what_may_be_kept(%x: !buffer) -> (!buffer, !buffer) {
  // CHECK-COUNT-4: "host.alloc"
  %viewed = "host.alloc"() : () -> !buffer
  %aliased = "host.alloc"() : () -> !buffer
  %kept = "host.alloc"() : () -> !buffer
  %last = "host.alloc"() : () -> !buffer
  %view = "host.view"(%viewed) {offset = "0"} : (!buffer) -> !buffer
  "host.launch"(%viewed, %view) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  %alias = "host.call"(%aliased) {target = "aten.mm.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [0]} : (!buffer) -> !buffer
  "host.call"(%kept) {target = "user.op.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = []} : (!buffer) -> ()
  "host.launch"(%last) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return %view, %alias : !buffer, !buffer
}

// CHECK-LABEL: func.func @a_temporary_waits_below_the_peak
func.func @a_temporary_waits_below_the_peak(%x: !buffer) {
  // CHECK-NEXT: %[[EARLY:.*]] = "host.alloc"
  // CHECK-NEXT: "host.launch"(%[[EARLY]])
  // CHECK-NEXT: "host.launch"(%arg0)
  // CHECK: "host.launch"(%[[EARLY]])
  %early = "host.alloc"() : () -> !buffer
  %late = "host.alloc"() : () -> !buffer
  "host.launch"(%early) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.launch"(%x) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.launch"(%late) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return
}

// CHECK-LABEL: func.func @but_not_across_a_new_peak
func.func @but_not_across_a_new_peak() {
  // CHECK-COUNT-2: "host.alloc"
  %early = "host.alloc"() : () -> !buffer
  %late = "host.alloc"() : () -> !buffer
  "host.launch"(%early) {kernel = "k", scalars = ""} : (!buffer) -> ()
  %large = "host.call"() {target = "aten.mm.default", kind = "library", arguments = "[[], {}]", writes = [], aliases = [-1]} : () -> !buffer
  "host.launch"(%late) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return
}

// CHECK-LABEL: func.func @nor_across_a_call_that_may_change_the_stream
func.func @nor_across_a_call_that_may_change_the_stream() {
  // CHECK-COUNT-2: "host.alloc"
  %early = "host.alloc"() : () -> !buffer
  %late = "host.alloc"() : () -> !buffer
  "host.launch"(%early) {kernel = "k", scalars = ""} : (!buffer) -> ()
  "host.call"() {target = "f", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = []} : () -> ()
  "host.launch"(%late) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return
}

// -----

!buffer = !host.buffer<"s0", "1", f32, "cpu">

// CHECK-LABEL: func.func @sizes_need_no_hints
func.func @sizes_need_no_hints(%x: !buffer) {
  // CHECK: "host.alloc"
  // CHECK-NOT: "host.alloc"
  %early = "host.alloc"() : () -> !buffer
  %late = "host.alloc"() : () -> !buffer
  "host.launch"(%x, %early) {kernel = "k", scalars = ""} : (!buffer, !buffer) -> ()
  "host.launch"(%late) {kernel = "k", scalars = ""} : (!buffer) -> ()
  return
}

// -----

!buffer = !host.buffer<"0", "1", f32, "cpu">

// CHECK-LABEL: func.func @allocation_precedes_both_its_views
func.func @allocation_precedes_both_its_views() -> (!buffer, !buffer) {
  // CHECK-NEXT: "host.alloc"
  // CHECK-COUNT-2: "host.view"
  %empty = "host.alloc"() : () -> !buffer
  %a = "host.view"(%empty) {offset = "0"} : (!buffer) -> !buffer
  %b = "host.view"(%empty) {offset = "1"} : (!buffer) -> !buffer
  return %a, %b : !buffer, !buffer
}
