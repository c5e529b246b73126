// RUN: pipeline-opt %s --readable | FileCheck %s --match-full-lines

// CHECK: // For reading only: this text does not parse.

// The named text parses again, to the same ops.
// RUN: pipeline-opt %s -o %t.plain
// RUN: pipeline-opt %s --name-values -o %t.named
// RUN: pipeline-opt %t.named | diff - %t.plain
// RUN: FileCheck %s --check-prefix=NAMED < %t.named

// NAMED: %argmax:2 = "graph.reduce"(%max, %iota)
// NAMED: %lane1 = "kern.lane"
// NAMED: %loop = scf.for %i = %c0 to %arg2 step %c32 iter_args(%carried = %cst)
// NAMED: %load = "kern.load"(%arg0, %index_1, %mask)

!x = !host.buffer<"4, s0", "1, 4", f32, "cpu">
!y = !host.buffer<"4, s0", "s0, 1", f32, "cuda:0">
!t = !graph.tensor<"4, s0", f32>
!zero = !graph.tensor<"", f32>
!places = !graph.tensor<"4, s0", i64>

// CHECK-NEXT: func.func @main
// CHECK-NEXT:     device = cpu
// CHECK-NEXT:     %arg0: buffer f32[4, s0] strides [1, 4]
// CHECK-NEXT: {
// CHECK-NEXT:   %read = graph.read %arg0 // f32[4, s0]
// CHECK-NEXT:   %max = graph.pointwise max %read, 0.0 // f32[4, s0]
// CHECK-NEXT:   %iota = graph.iota {map = [d1]} // i64[4, s0]
// CHECK-NEXT:   %argmax:2 = graph.reduce argmax %max, %iota {dims = [1]} // f32[4, 1]; i64[4, 1]
// CHECK-NEXT:   %add = host.call aten.add.Tensor(%arg0, s0, alpha=2) {kind = fallback} // buffer f32[4, s0] on cuda:0
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
func.func @main(%x: !x) attributes {device = "cpu"} {
  %0 = "graph.read"(%x) : (!x) -> !t
  %1 = "graph.constant"() {value = 0.0 : f64} : () -> !zero
  %2 = "graph.pointwise"(%0, %1) {fn = "max"} : (!t, !zero) -> !t
  %3 = "graph.iota"() {map = "d1"} : () -> !places
  %4:2 = "graph.reduce"(%2, %3) {kind = "argmax", dims = [1]}
      : (!t, !places) -> (!graph.tensor<"4, 1", f32>, !graph.tensor<"4, 1", i64>)
  %5 = "host.call"(%x) {target = "aten.add.Tensor", kind = "fallback", writes = [], aliases = [-1],
      arguments = "[[{\"operand\": 0}, {\"expr\": \"s0\"}], {\"alpha\": 2}]"} : (!x) -> !y
  return
}

// An index within another keeps its parentheses.
// CHECK-NEXT: kern.func @row_sums
// CHECK-NEXT:     grid = [%arg2]
// CHECK-NEXT:     tile = [4, 32]
// CHECK-NEXT:     warps = 1
// CHECK-NEXT:     %arg0: ptr<f32> {multiple = 16}
// CHECK-NEXT:     %arg1: ptr<f32>
// CHECK-NEXT:     %arg2: index {min = 1}
// CHECK-NEXT: {
// CHECK-NEXT:   %program = kern.program_id 0 // index uniform
// CHECK-NEXT:   %lane0 = kern.lane 0 // index along 0
// CHECK-NEXT:   %lane1 = kern.lane 1 // index along 1
// CHECK-NEXT:   %loop = scf.for %i = 0 to %arg2 step 32 iter_args(%carried = 0.1) { // f32 along 0, 1
// CHECK-NEXT:     %mask = arith.cmpi %i + %lane1 < %arg2 // i1 along 1
// CHECK-NEXT:     %load = kern.load %arg0[(%i + %lane1)*4 + %lane0] if %mask // f32 along 0, 1
// CHECK-NEXT:     %add = arith.addf %carried, %load // f32 along 0, 1
// CHECK-NEXT:     scf.yield %add
// CHECK-NEXT:   }
// CHECK-NEXT:   %sum = kern.reduce sum %loop {axes = [1]} // f32 along 0
// CHECK-NEXT:   %eq = arith.cmpi %program == 0 // i1 uniform
// CHECK-NEXT:   scf.if %eq {
// CHECK-NEXT:     kern.store %arg1[%lane0], %sum {axes = [0]}
// CHECK-NEXT:   } else {
// CHECK-NEXT:     kern.store sum %arg1[%lane0], %sum {axes = [0]}
// CHECK-NEXT:   }
// CHECK-NEXT: }
"kern.func"() ({
^bb0(%x: !kern.ptr<f32>, %out: !kern.ptr<f32>, %n: index):
  %zero = arith.constant 0 : index
  %step = arith.constant 32 : index
  %start = arith.constant 0.1 : f32
  %all = arith.constant true
  %0 = "kern.program_id"() {dim = 0} : () -> index
  %1 = "kern.lane"() {axis = 0} : () -> index
  %2 = "kern.lane"() {axis = 1} : () -> index
  %3 = scf.for %k = %zero to %n step %step iter_args(%total = %start) -> f32 {
    %4 = "kern.index"(%k, %2) {expr = "v0 + v1"} : (index, index) -> index
    %5 = "kern.index"(%4, %1) {expr = "v0*4 + v1"} : (index, index) -> index
    %6 = arith.cmpi slt, %4, %n : index
    %7 = "kern.load"(%x, %5, %6) : (!kern.ptr<f32>, index, i1) -> f32
    %8 = arith.addf %total, %7 : f32
    scf.yield %8 : f32
  }
  %9 = "kern.reduce"(%3) {kind = "sum", axes = [1]} : (f32) -> f32
  %10 = arith.cmpi eq, %0, %zero : index
  scf.if %10 {
    "kern.store"(%out, %1, %all, %9) {kind = "unique", axes = [0]} : (!kern.ptr<f32>, index, i1, f32) -> ()
  } else {
    "kern.store"(%out, %1, %all, %9) {kind = "sum", axes = [0]} : (!kern.ptr<f32>, index, i1, f32) -> ()
  }
}) {sym_name = "row_sums", facts = [{multiple = 16}, {}, {min = 1}], tile = [4, 32], warps = 1, grid = "a2"} : () -> ()
