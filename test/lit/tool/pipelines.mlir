// Flags run in the order given. Passes take --target unless their own option is set.
// RUN: pipeline-opt %s --cse --tile='choice=1' -canonicalize --target=sm_80 \
// RUN:   --dump-pass-pipeline --mlir-print-ir-after-all --mlir-timing 2>&1 | FileCheck %s

// CHECK: builtin.module(cse,tile{target=sm_80 choice=1},canonicalize)
// CHECK: IR Dump After cse
// CHECK: "kern.axis"
// CHECK: IR Dump After tile
// CHECK-NOT: "kern.axis"
// CHECK: IR Dump After canonicalize
// CHECK: Execution time report
// CHECK: % tile

// A nested pass touches only the ops that it is nested in.
// RUN: pipeline-opt %s --pass-pipeline='builtin.module(func.func(cse), kern.func(tile))' \
// RUN:   | FileCheck %s --check-prefix=NESTED

// NESTED-LABEL: func.func @twice
// NESTED: return %[[ONE:.*]], %[[ONE]]
// NESTED-COUNT-2: arith.addf
// NESTED: tile = [

// RUN: pipeline-opt %s --emit=ttgir --target=sm_80 | FileCheck %s --check-prefix=TTGIR

// TTGIR: #ttg.blocked<
// TTGIR: ttg.target = "cuda:80"
// TTGIR: tt.func {{.*}}@quadruple

// RUN: pipeline-opt %s --emit=ttir --readable | FileCheck %s --check-prefix=VIEW

// VIEW: tt.func @quadruple
// VIEW: %lane = tt.make_range

// RUN: pipeline-opt %s --emit=ptx --target=sm_80 | FileCheck %s --check-prefix=PTX

// PTX: .target sm_80
// PTX: .entry quadruple
// PTX: st.global
// PTX: .file {{.*}}pipelines.mlir

func.func @twice() -> (i32, i32) {
  %a = arith.constant 1 : i32
  %b = arith.constant 1 : i32
  return %a, %b : i32, i32
}

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %n = arith.constant 4096 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %a = arith.addf %x, %x : f32
  %b = arith.addf %x, %x : f32
  %sum = arith.addf %a, %b : f32
  "kern.store"(%q, %i, %true, %sum) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "quadruple", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()
