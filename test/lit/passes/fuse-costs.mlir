// RUN: pipeline-opt %s --split-input-file --fuse | FileCheck %s
// RUN: pipeline-opt %s --split-input-file --pass-pipeline='builtin.module(fuse{target=sm_86})' \
// RUN:   | FileCheck %s --check-prefix=SLOW

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!column = !host.buffer<"1, 4096", "4096, 1", f32, "cpu">
!row = !host.buffer<"4096, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>

// CHECK-LABEL: func.func @cheap_value_is_recomputed
func.func @cheap_value_is_recomputed(%x: !buffer, %rows: !row, %columns: !column) {
  // CHECK-NOT: "host.alloc"{{.*}}"4096, 4096"
  // CHECK: return
  %v0 = "graph.read"(%x) : (!buffer) -> !matrix
  %v1 = "graph.pointwise"(%v0) {fn = "exp"} : (!matrix) -> !matrix
  %r = "graph.reduce"(%v1) {dims = [1], kind = "sum"} : (!matrix) -> !graph.tensor<"4096, 1", f32>
  "graph.write"(%rows, %r) : (!row, !graph.tensor<"4096, 1", f32>) -> ()
  %t = "graph.view"(%v1) {map = "d1, d0"} : (!matrix) -> !matrix
  %both = "graph.pointwise"(%v1, %t) {fn = "add"} : (!matrix, !matrix) -> !matrix
  %c = "graph.reduce"(%both) {dims = [0], kind = "sum"} : (!matrix) -> !graph.tensor<"1, 4096", f32>
  "graph.write"(%columns, %c) : (!column, !graph.tensor<"1, 4096", f32>) -> ()
  return
}

// -----

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!column = !host.buffer<"1, 4096", "4096, 1", f32, "cpu">
!row = !host.buffer<"4096, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>

// CHECK-LABEL: func.func @costly_value_is_stored
func.func @costly_value_is_stored(%x: !buffer, %rows: !row, %columns: !column) {
  // CHECK: "host.alloc"{{.*}}"4096, 4096"
  // CHECK: return
  %v0 = "graph.read"(%x) : (!buffer) -> !matrix
  %v1 = "graph.pointwise"(%v0) {fn = "sin"} : (!matrix) -> !matrix
  %v2 = "graph.pointwise"(%v1) {fn = "tan"} : (!matrix) -> !matrix
  %v3 = "graph.pointwise"(%v2) {fn = "lgamma"} : (!matrix) -> !matrix
  %r = "graph.reduce"(%v3) {dims = [1], kind = "sum"} : (!matrix) -> !graph.tensor<"4096, 1", f32>
  "graph.write"(%rows, %r) : (!row, !graph.tensor<"4096, 1", f32>) -> ()
  %t = "graph.view"(%v3) {map = "d1, d0"} : (!matrix) -> !matrix
  %both = "graph.pointwise"(%v3, %t) {fn = "add"} : (!matrix, !matrix) -> !matrix
  %c = "graph.reduce"(%both) {dims = [0], kind = "sum"} : (!matrix) -> !graph.tensor<"1, 4096", f32>
  "graph.write"(%columns, %c) : (!column, !graph.tensor<"1, 4096", f32>) -> ()
  return
}

// -----

!buffer = !host.buffer<"4096, 4096", "4096, 1", f32, "cpu">
!angles = !host.buffer<"4096", "1", f32, "cpu">
!matrix = !graph.tensor<"4096, 4096", f32>
!vector = !graph.tensor<"4096", f32>

// CHECK-LABEL: func.func @often_repeated_sine_gets_a_kernel
func.func @often_repeated_sine_gets_a_kernel(%x: !buffer, %angles: !angles, %y: !buffer) {
  // CHECK-COUNT-2: "host.launch"
  // CHECK-NEXT: return
  %a = "graph.read"(%angles) : (!angles) -> !vector
  %sin = "graph.pointwise"(%a) {fn = "sin"} : (!vector) -> !vector
  %b = "graph.read"(%x) : (!buffer) -> !matrix
  %c = "graph.pointwise"(%b, %sin) {fn = "mul"} : (!matrix, !vector) -> !matrix
  "graph.write"(%y, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"16, 4096", "4096, 1", f32, "cpu">
!angles = !host.buffer<"4096", "1", f32, "cpu">
!matrix = !graph.tensor<"16, 4096", f32>
!vector = !graph.tensor<"4096", f32>

// CHECK-LABEL: func.func @seldom_repeated_sine_is_not_worth_a_launch
func.func @seldom_repeated_sine_is_not_worth_a_launch(%x: !buffer, %angles: !angles, %y: !buffer) {
  // CHECK-NEXT: "host.launch"
  // CHECK-NEXT: return
  %a = "graph.read"(%angles) : (!angles) -> !vector
  %sin = "graph.pointwise"(%a) {fn = "sin"} : (!vector) -> !vector
  %b = "graph.read"(%x) : (!buffer) -> !matrix
  %c = "graph.pointwise"(%b, %sin) {fn = "mul"} : (!matrix, !vector) -> !matrix
  "graph.write"(%y, %c) : (!buffer, !matrix) -> ()
  return
}

// -----

!buffer = !host.buffer<"512, 4096", "4096, 1", f32, "cpu">
!weights = !host.buffer<"4096", "1", f32, "cpu">
!sums = !host.buffer<"512, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"512, 4096", f32>
!vector = !graph.tensor<"4096", f32>

// CHECK-LABEL: func.func @small_nests_merge_to_save_a_launch
func.func @small_nests_merge_to_save_a_launch(%x: !buffer, %z: !buffer, %w: !weights, %y: !buffer, %s: !sums) {
  // CHECK-NEXT: "host.launch"
  // CHECK-NEXT: return
  %v = "graph.read"(%w) : (!weights) -> !vector
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a, %v) {fn = "mul"} : (!matrix, !vector) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  %c = "graph.read"(%z) : (!buffer) -> !matrix
  %d = "graph.pointwise"(%c, %v) {fn = "mul"} : (!matrix, !vector) -> !matrix
  %r = "graph.reduce"(%d) {dims = [1], kind = "sum"} : (!matrix) -> !graph.tensor<"512, 1", f32>
  "graph.write"(%s, %r) : (!sums, !graph.tensor<"512, 1", f32>) -> ()
  return
}

// -----

!buffer = !host.buffer<"32768, 4096", "4096, 1", f32, "cpu">
!weights = !host.buffer<"4096", "1", f32, "cpu">
!sums = !host.buffer<"32768, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"32768, 4096", f32>
!vector = !graph.tensor<"4096", f32>

// CHECK-LABEL: func.func @large_nests_that_share_little_stay_apart
func.func @large_nests_that_share_little_stay_apart(%x: !buffer, %z: !buffer, %w: !weights, %y: !buffer, %s: !sums) {
  // CHECK-COUNT-2: "host.launch"
  // CHECK-NEXT: return
  %v = "graph.read"(%w) : (!weights) -> !vector
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %b = "graph.pointwise"(%a, %v) {fn = "mul"} : (!matrix, !vector) -> !matrix
  "graph.write"(%y, %b) : (!buffer, !matrix) -> ()
  %c = "graph.read"(%z) : (!buffer) -> !matrix
  %d = "graph.pointwise"(%c, %v) {fn = "mul"} : (!matrix, !vector) -> !matrix
  %r = "graph.reduce"(%d) {dims = [1], kind = "sum"} : (!matrix) -> !graph.tensor<"32768, 1", f32>
  "graph.write"(%s, %r) : (!sums, !graph.tensor<"32768, 1", f32>) -> ()
  return
}

// -----

!buffer = !host.buffer<"64, 200000", "200000, 1", f32, "cpu">
!sums = !host.buffer<"64, 1", "1, 1", f32, "cpu">
!matrix = !graph.tensor<"64, 200000", f32>

// The 64 rows occupy too little of an H100, but use nearly all of the slower memory of an sm_86.
// CHECK-LABEL: func.func @split_depends_on_the_gpu
// SLOW-LABEL: func.func @split_depends_on_the_gpu
func.func @split_depends_on_the_gpu(%x: !buffer, %y: !sums) {
  // CHECK-COUNT-2: "host.launch"
  // SLOW-NEXT: "host.launch"
  // SLOW-NEXT: return
  %a = "graph.read"(%x) : (!buffer) -> !matrix
  %r = "graph.reduce"(%a) {dims = [1], kind = "sum"} : (!matrix) -> !graph.tensor<"64, 1", f32>
  "graph.write"(%y, %r) : (!sums, !graph.tensor<"64, 1", f32>) -> ()
  return
}
