// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --fuse | FileCheck %s

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// Both accesses are contiguous, so the two dimensions also become one axis.
// CHECK-LABEL: func.func @producer_into_consumer
func.func @producer_into_consumer(%x: !buffer, %y: !buffer) {
  // CHECK-NEXT: "host.launch"(%arg0, %arg1)
  // CHECK-NEXT: return
  // CHECK: "kern.axis"
  // CHECK-NOT: kern.axis
  // CHECK: %[[A:.*]] = "kern.load"
  // CHECK: %[[B:.*]] = "kern.math"(%[[A]]) {fn = "exp"}
  // CHECK: %[[C:.*]] = arith.addf %[[A]], %[[B]]
  // CHECK: "kern.store"(%arg1, {{.*}}, %[[C]])
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  %c = "graph.pointwise"(%a, %b) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%y, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @transposed_input_keeps_two_axes
func.func @transposed_input_keeps_two_axes(%x: !buffer, %y: !buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK-COUNT-2: "kern.axis"
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.view"(%a) {map = "d1, d0"} : (!matrix) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @call_between_producer_and_consumer
func.func @call_between_producer_and_consumer(%x: !buffer, %y: !buffer, %z: !buffer) {
  // CHECK: "host.launch"(%arg0, %arg1)
  // CHECK-NEXT: %[[CALLED:.*]] = "host.call"(%arg1)
  // CHECK-NEXT: "host.launch"({{.*}}%[[CALLED]]
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  %called = "host.call"(%y) {target = "f", kind = "fallback", arguments = "[[], {}]", writes = [], aliases = [-1]} : (!buffer) -> !buffer
  %c = "graph.read"(%called) : (!buffer) -> !matrix
  %d = "graph.pointwise"(%b, %c) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%z, %d) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @siblings_share_a_load
func.func @siblings_share_a_load(%x: !buffer, %y: !buffer, %z: !buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK: "kern.load"
  // CHECK-NOT: kern.load
  // CHECK-COUNT-2: "kern.store"
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  %c = "graph.pointwise"(%a) {fn = "neg"} : (!matrix) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  "graph.write"(%z, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @strangers_stay_apart_and_share_their_code
func.func @strangers_stay_apart_and_share_their_code(%x: !buffer, %y: !buffer, %z: !buffer, %w: !buffer) {
  // CHECK: "host.launch"(%arg0, %arg1) {kernel = [[NAME:"[^"]*"]]
  // CHECK: "host.launch"(%arg2, %arg3) {kernel = [[NAME]]
  // CHECK: "kern.func"
  // CHECK-NOT: kern.func
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  %c = "graph.read"(%z) : (!buffer) -> !matrix
  %d = "graph.pointwise"(%c) {fn = "exp"} : (!matrix) -> !matrix
  "graph.write"(%w, %d) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @different_code_is_not_shared
func.func @different_code_is_not_shared(%x: !buffer, %y: !buffer, %z: !buffer, %w: !buffer) {
  // CHECK-COUNT-2: "kern.func"
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  %c = "graph.read"(%z) : (!buffer) -> !matrix
  %d = "graph.pointwise"(%c) {fn = "log"} : (!matrix) -> !matrix
  "graph.write"(%w, %d) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>
!column = !graph.tensor<"1024, 1", f32>

// CHECK-LABEL: func.func @prologue_and_epilogue_of_a_reduction
func.func @prologue_and_epilogue_of_a_reduction(%x: !buffer, %y: !buffer) {
  // CHECK-NOT: host.alloc
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK: "kern.reduce"({{.*}}) {axes = [1], kind = "sum"}
  // CHECK: arith.divf
  // CHECK: "kern.store"({{.*}}) {axes = [0, 1]
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  %total = "graph.reduce"(%b) {dims = [1], kind = "sum"} : (!matrix) -> !column
  %c = "graph.pointwise"(%b, %total) {fn = "div"} : (!matrix, !column) -> !matrix
  "graph.write"(%y, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>
!column = !graph.tensor<"1024, 1", f32>

// CHECK-LABEL: func.func @epilogue_needs_other_rows
func.func @epilogue_needs_other_rows(%x: !buffer, %y: !buffer) {
  // CHECK: %[[TEMPORARY:.*]] = "host.alloc"
  // CHECK: "host.launch"(%arg0, %[[TEMPORARY]])
  // CHECK: "host.launch"({{.*}}%[[TEMPORARY]]
  // CHECK-NOT: host.launch
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %total = "graph.reduce"(%a) {dims = [1], kind = "sum"} : (!matrix) -> !column
  %flipped = "graph.view"(%total) {map = "1023 - d0, 0"} : (!column) -> !column
  %c = "graph.pointwise"(%a, %flipped) {fn = "div"} : (!matrix, !column) -> !matrix
  "graph.write"(%y, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!long_buffer = !host.buffer<"16777216", "1", f32, "cpu">
!long = !graph.tensor<"16777216", f32>
!one_buffer = !host.buffer<"1", "1", f32, "cpu">
!one = !graph.tensor<"1", f32>

// One program cannot keep the GPU busy.
// CHECK-LABEL: func.func @long_reduction_is_split
func.func @long_reduction_is_split(%x: !long_buffer, %y: !one_buffer) {
  // CHECK: %[[TEMPORARY:.*]] = "host.alloc"
  // CHECK: "host.launch"(%arg0, %[[TEMPORARY]])
  // CHECK: "host.launch"({{.*}}%[[TEMPORARY]]
  // CHECK-NOT: host.launch
  // CHECK: "kern.part"
  %a = "graph.read"(%x) : (!long_buffer) -> !long
  %total = "graph.reduce"(%a) {dims = [0], kind = "sum"} : (!long) -> !one
  "graph.write"(%y, %total) : (!one_buffer, !one) -> ()
  return
}

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">
!short = !graph.tensor<"256", f32>
!one_buffer = !host.buffer<"1", "1", f32, "cpu">
!one = !graph.tensor<"1", f32>

// CHECK-LABEL: func.func @short_reduction_is_whole
func.func @short_reduction_is_whole(%x: !short_buffer, %y: !one_buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK: return
  // CHECK-NOT: kern.part
  %a = "graph.read"(%x) : (!short_buffer) -> !short
  %total = "graph.reduce"(%a) {dims = [0], kind = "sum"} : (!short) -> !one
  "graph.write"(%y, %total) : (!one_buffer, !one) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @update_in_place
func.func @update_in_place(%x: !buffer) {
  // CHECK-NEXT: "host.launch"(%arg0)
  // CHECK-NEXT: return
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.view"(%a) {map = "d0, d1"} : (!matrix) -> !matrix
  %c = "graph.pointwise"(%a, %b) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%x, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// One kernel would overwrite elements that other programs have yet to read.
// CHECK-LABEL: func.func @update_from_other_elements
func.func @update_from_other_elements(%x: !buffer) {
  // CHECK: %[[TEMPORARY:.*]] = "host.alloc"
  // CHECK: "host.launch"(%arg0, %[[TEMPORARY]])
  // CHECK: "host.launch"({{.*}}%[[TEMPORARY]]
  // CHECK-NOT: host.launch
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.view"(%a) {map = "d1, d0"} : (!matrix) -> !matrix
  %c = "graph.pointwise"(%a, %b) {fn = "add"} : (!matrix, !matrix) -> !matrix
  "graph.write"(%x, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

// CHECK-LABEL: func.func @unused_values_go
func.func @unused_values_go(%x: !buffer, %y: !buffer) {
  // CHECK-NEXT: return
  // CHECK-NOT: kern.func
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!matrix) -> !matrix
  %unused = "host.alloc"() : () -> !buffer
  return
}

// -----

!sized_buffer = !host.buffer<"s0", "1", f32, "cpu">
!sized = !graph.tensor<"s0", f32>

// CHECK-LABEL: func.func @symbolic_size_is_an_argument
func.func @symbolic_size_is_an_argument(%x: !sized_buffer, %y: !sized_buffer)
    attributes {symbols = {s0 = {min = 2, hint = 4096}}} {
  // CHECK: "host.launch"(%arg0, %arg1) {{.*}} scalars = "s0"
  // CHECK: "kern.axis"(%arg2)
  %a = "graph.read"(%x) : (!sized_buffer) -> !sized
  "graph.write"(%y, %a) : (!sized_buffer, !sized) -> ()
  return
}

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">
!short = !graph.tensor<"256", f32>
!padded_buffer = !host.buffer<"258", "1", f32, "cpu">
!padded = !graph.tensor<"258", f32>
!number = !graph.tensor<"", f32>

// CHECK-LABEL: func.func @padding_masks_the_load
func.func @padding_masks_the_load(%x: !short_buffer, %y: !padded_buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK: %[[INSIDE:.*]] = arith.andi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[INSIDE]])
  // CHECK: "kern.store"(%arg1, %{{.*}}, %true
  %a = "graph.read"(%x) : (!short_buffer) -> !short
  %fill = "graph.constant"() {value = 1.0} : () -> !number
  %b = "graph.pad"(%a, %fill) {map = "d0 - 1"} : (!short, !number) -> !padded
  "graph.write"(%y, %b) : (!padded_buffer, !padded) -> ()
  return
}

// -----

!long_buffer = !host.buffer<"16777216", "1", f32, "cpu">
!long = !graph.tensor<"16777216", f32>
!short_buffer = !host.buffer<"256", "1", f32, "cpu">
!short = !graph.tensor<"256", f32>
!indices_buffer = !host.buffer<"256", "1", i64, "cpu">
!indices = !graph.tensor<"256", i64>

// CHECK-LABEL: func.func @checked_gather
func.func @checked_gather(%x: !long_buffer, %at: !indices_buffer, %y: !short_buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK-DAG: "kern.assert"
  // CHECK-DAG: "kern.clamp"
  %a = "graph.read"(%x) : (!long_buffer) -> !long
  %i = "graph.read"(%at) : (!indices_buffer) -> !indices
  %b = "graph.gather"(%a, %i) {limits = "16777216", map = "i0", policy = "check"} : (!long, !indices) -> !short
  "graph.write"(%y, %b) : (!short_buffer, !short) -> ()
  return
}

// -----

!long_buffer = !host.buffer<"16777216", "1", f32, "cpu">
!long = !graph.tensor<"16777216", f32>
!short_buffer = !host.buffer<"256", "1", f32, "cpu">
!short = !graph.tensor<"256", f32>
!indices_buffer = !host.buffer<"256", "1", i64, "cpu">
!indices = !graph.tensor<"256", i64>

// CHECK-LABEL: func.func @clamped_gather
func.func @clamped_gather(%x: !long_buffer, %at: !indices_buffer, %y: !short_buffer) {
  // CHECK: "host.launch"
  // CHECK-NOT: host.launch
  // CHECK-NOT: kern.assert
  // CHECK: "kern.clamp"
  // CHECK-NOT: kern.assert
  %a = "graph.read"(%x) : (!long_buffer) -> !long
  %i = "graph.read"(%at) : (!indices_buffer) -> !indices
  %b = "graph.gather"(%a, %i) {limits = "16777216", map = "i0", policy = "clamp"} : (!long, !indices) -> !short
  "graph.write"(%y, %b) : (!short_buffer, !short) -> ()
  return
}

// -----

!short_buffer = !host.buffer<"256", "1", f32, "cpu">
!short = !graph.tensor<"256", f32>
!indices_buffer = !host.buffer<"256", "1", i64, "cpu">
!indices = !graph.tensor<"256", i64>
!flag = !graph.tensor<"", i1>

// CHECK-LABEL: func.func @reader_waits_for_a_scatter
func.func @reader_waits_for_a_scatter(%x: !short_buffer, %at: !indices_buffer, %y: !short_buffer, %z: !short_buffer) {
  // CHECK: "host.launch"({{.*}}%arg2)
  // CHECK-NEXT: "host.launch"(%arg2, %arg3)
  // CHECK: "kern.store"({{.*}} kind = "sum"
  %a = "graph.read"(%x) : (!short_buffer) -> !short
  %i = "graph.read"(%at) : (!indices_buffer) -> !indices
  %all = "graph.constant"() {value = 1} : () -> !flag
  "graph.scatter"(%y, %a, %all, %i) {kind = "sum", limits = "256", map = "i0", policy = "check"} : (!short_buffer, !short, !flag, !indices) -> ()
  %b = "graph.read"(%y) : (!short_buffer) -> !short
  "graph.write"(%z, %b) : (!short_buffer, !short) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

func.func @tensor_argument(%a: !matrix, %y: !buffer) {
  // expected-error @below {{expects tensors that graph ops define; read a buffer instead}}
  "graph.write"(%y, %a) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"1024, 1024", "1024, 1", f32, "cpu">
!matrix = !graph.tensor<"1024, 1024", f32>

func.func @foreign_op(%x: !buffer) {
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  // expected-error @below {{'arith.constant' op cannot be beside graph ops in a function that is fused}}
  %one = arith.constant 1 : i32
  return
}
