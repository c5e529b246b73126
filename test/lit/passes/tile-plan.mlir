// RUN: pipeline-opt %s --tile=print=plan -o /dev/null 2>&1 | FileCheck %s

// CHECK-LABEL: @a_held_row_needs_no_sweep
// CHECK-NEXT: schedule: {{.*}}2048 held in 2048 lanes
// CHECK-NEXT: tile at axis0 = program0, axis1 = lane0
// CHECK-NEXT: copy %2 (kern.index)
// CHECK-NEXT: copy %3 (kern.load) masked along [0, 1]
// CHECK-NEXT: collect %4
// CHECK-NEXT: finish %4
// CHECK-NEXT: copy %5
// CHECK-NEXT: barrier
// CHECK-NEXT: copy %arg0 (kern.store)
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 2048 : index
  %0 = "kern.axis"(%rows) {number = 0} : (index) -> index
  %1 = "kern.axis"(%columns) {number = 1} : (index) -> index
  %2 = "kern.index"(%0, %1) {expr = "v0*2048 + v1"} : (index, index) -> index
  %3 = "kern.load"(%p, %2, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %4 = "kern.reduce"(%3) {axes = [1], kind = "sum"} : (f32) -> f32
  %5 = arith.mulf %3, %4 : f32
  "kern.store"(%p, %2, %true, %5) {axes = [0, 1], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "a_held_row_needs_no_sweep", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// CHECK-LABEL: @a_long_row_is_loaded_again
// CHECK-NEXT: schedule: {{.*}}131072 in a loop
// CHECK-NEXT: tile at axis0 = program0
// CHECK-NEXT: sweep
// CHECK-NEXT: loop counter{{[0-9]+}} from 0 to 131072 by
// CHECK-NEXT: copy %2 (kern.index)
// CHECK-NEXT: copy %3 (kern.load) masked along [0, 1]
// CHECK-NEXT: collect %4
// CHECK-NEXT: carry %4
// CHECK-NEXT: finish %4
// CHECK-NEXT: sweep
// CHECK-NEXT: loop
// CHECK-NEXT: copy %2 (kern.index)
// CHECK-NEXT: copy %3 (kern.load) masked along [0, 1]
// CHECK-NEXT: copy %5
// CHECK-NEXT: copy %arg1 (kern.store)
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 131072 : index
  %0 = "kern.axis"(%rows) {number = 0} : (index) -> index
  %1 = "kern.axis"(%columns) {number = 1} : (index) -> index
  %2 = "kern.index"(%0, %1) {expr = "v0*131072 + v1"} : (index, index) -> index
  %3 = "kern.load"(%p, %2, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %4 = "kern.reduce"(%3) {axes = [1], kind = "sum"} : (f32) -> f32
  %5 = arith.mulf %3, %4 : f32
  "kern.store"(%q, %2, %true, %5) {axes = [0, 1], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "a_long_row_is_loaded_again", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()
