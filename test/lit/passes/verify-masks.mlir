// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --verify-masks | FileCheck %s

// Nothing to check.
// CHECK-LABEL: func.func @no_kernel
func.func @no_kernel() {
  return
}

// -----

!buffer = !host.buffer<"37, 1025", "1025, 1", f32, "cpu">
!tensor = !graph.tensor<"37, 1025", f32>
// CHECK-LABEL: func.func @graph
func.func @graph(%x: !buffer, %y: !buffer) {
  // CHECK: "graph.pointwise"
  // CHECK-NOT: kern.load
  %a = "graph.read"(%x) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!tensor) -> !tensor
  "graph.write"(%y, %b) : (!buffer, !tensor) -> ()
  // CHECK: return
  return
}

// -----

// Sizes without limits, and a division by one of them.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: index, %m: index):
  %true = arith.constant true
  // CHECK: "kern.axis"
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %j = "kern.index"(%i, %m) {expr = "(v0 - 5) % v1"} : (index, index) -> index
  %x = "kern.load"(%p, %j, %true) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "untiled"
}) {sym_name = "untiled", facts = [{}, {}, {min = 0}, {min = 1}]} : () -> ()

// -----

// The mask can go, but stays here.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 1024 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "tiled"
}) {sym_name = "tiled", facts = [{multiple = 16}], grid = "4", tile = [256], warps = 1} : () -> ()

// -----

// A weight loses its row's mask, so dead rows carry other sums through the loop. None is stored.
"kern.func"() ({
^bb0(%w: !kern.ptr<f32>, %out: !kern.ptr<f32>):
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %c32 = arith.constant 32 : index
  %c128 = arith.constant 128 : index
  %row = "kern.lane"() {axis = 0} : () -> index
  %lane = "kern.lane"() {axis = 1} : () -> index
  %live = arith.cmpi slt, %row, %c3 : index
  %sums = scf.for %k = %c0 to %c128 step %c32 iter_args(%sum = %zero) -> f32 {
    %i = "kern.index"(%k, %lane) {expr = "v0 + v1"} : (index, index) -> index
    %x = "kern.load"(%w, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
    %next = arith.addf %sum, %x : f32
    scf.yield %next : f32
  }
  %total = "kern.reduce"(%sums) {axes = [1], kind = "sum"} : (f32) -> f32
  "kern.store"(%out, %row, %live, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "dead_rows"
}) {sym_name = "dead_rows", facts = [{}, {}], grid = "1", tile = [4, 32], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<i8>):
  %true = arith.constant true
  %x = arith.constant 1 : i8
  %base = arith.constant 2147483616 : i32
  %lane = "kern.lane"() {axis = 0} : () -> i32
  %i = arith.addi %base, %lane : i32
  "kern.store"(%p, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<i8>, i32, i1, i8) -> ()
  // CHECK-LABEL: sym_name = "offset_fits"
}) {sym_name = "offset_fits", facts = [{}], grid = "1", tile = [32], warps = 1} : () -> ()

// -----

// expected-error @below {{has 1 obligation that could not be proved}}
"kern.func"() ({
^bb0(%p: !kern.ptr<i8>):
  %true = arith.constant true
  %x = arith.constant 1 : i8
  %base = arith.constant 2147483617 : i32
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // expected-error @below {{cannot prove that its result fits in 32 bits: it fails for l0 = 31, p0 = 0}}
  %i = arith.addi %base, %lane : i32
  "kern.store"(%p, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<i8>, i32, i1, i8) -> ()
}) {sym_name = "offset_overflows", facts = [{}], grid = "1", tile = [32], warps = 1} : () -> ()

// -----

// expected-error @below {{has 1 obligation that could not be proved}}
"kern.func"() ({
^bb0(%p: !kern.ptr<i32>, %n: index):
  %true = arith.constant true
  %zero = arith.constant 0 : index
  // expected-error @below {{cannot prove that its operand fits in 32 bits: it fails for a1 = 2147483648}}
  %x = arith.index_cast %n : index to i32
  "kern.store"(%p, %zero, %true, %x) {axes = [], kind = "unique"} : (!kern.ptr<i32>, index, i1, i32) -> ()
}) {sym_name = "cast_overflows", facts = [{}, {min = 0, max = 2147483648}]} : () -> ()

// -----

// expected-error @below {{has 1 obligation that could not be proved}}
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %x = arith.constant 1.0 : f32
  %lane = "kern.lane"() {axis = 0} : () -> index
  // expected-error @below {{cannot prove that its divisors are positive: it fails for a1 = 0}}
  %i = "kern.index"(%lane, %n) {expr = "v0 // v1"} : (index, index) -> index
  "kern.store"(%p, %i, %true, %x) {axes = [0], kind = "set"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "divisor_zero", facts = [{}, {min = 0, max = 8}], grid = "1", tile = [32], warps = 1} : () -> ()
