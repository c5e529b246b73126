// RUN: pipeline-opt %s --pack-loads | FileCheck %s

// The second pointer may not be aligned, and the kernel takes only half of each word of the third.
// CHECK: ^bb0(%arg0: !kern.ptr<i32>, %arg1: !kern.ptr<bf16>, %arg2: !kern.ptr<bf16>,
"kern.func"() ({
^bb0(%p: !kern.ptr<bf16>, %q: !kern.ptr<bf16>, %r: !kern.ptr<bf16>, %n: index):
  %true = arith.constant true
  // CHECK: %[[I:.*]] = "kern.axis"
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  %even = "kern.index"(%i) {expr = "v0*2"} : (index) -> index
  %odd = "kern.index"(%i) {expr = "v0*2 + 1"} : (index) -> index
  %next = "kern.index"(%i) {expr = "v0*2 + 2"} : (index) -> index
  // CHECK: %[[WORD:.*]] = "kern.load"(%arg0, %[[I]], %true) {{.*}} -> i32
  // CHECK-NEXT: %[[LOW:.*]] = arith.trunci %[[WORD]] : i32 to i16
  // CHECK-NEXT: arith.bitcast %[[LOW]] : i16 to bf16
  // CHECK: arith.shrui %[[WORD]], %c16_i32
  // CHECK-COUNT-4: "kern.load"{{.*}} -> bf16
  %a = "kern.load"(%p, %even, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
  %b = "kern.load"(%p, %odd, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
  %c = "kern.load"(%q, %even, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
  %d = "kern.load"(%q, %odd, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
  %e = "kern.load"(%r, %even, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
  %f = "kern.load"(%r, %next, %true) : (!kern.ptr<bf16>, index, i1) -> bf16
}) {sym_name = "pairs", facts = [{multiple = 16}, {}, {multiple = 16}, {min = 1, max = 4096}]} : () -> ()
