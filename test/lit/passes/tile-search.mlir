// RUN: pipeline-opt %s --tile=print=plan -o /dev/null 2>&1 | FileCheck %s
// RUN: pipeline-opt %s --verify-masks -o /dev/null

// Nine rows are summed for each result, so a thread takes several rows and loads each once.
// CHECK-LABEL: @a_window_runs_in_strips
// CHECK-NEXT: schedule: 40000 held in {{[0-9]+}} tiles of 1, split into {{[0-9]+}} parts; 999 spread
"kern.func"() ({
^bb0(%p: !kern.ptr<f16>, %q: !kern.ptr<f16>):
  %true = arith.constant true
  %rows = arith.constant 40000 : index
  %columns = arith.constant 999 : index
  %row = "kern.axis"(%rows) {number = 0} : (index) -> index
  %column = "kern.axis"(%columns) {number = 1} : (index) -> index
  %i0 = "kern.index"(%row, %column) {expr = "v0*999 + v1"} : (index, index) -> index
  %x0 = "kern.load"(%p, %i0, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i1 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 999"} : (index, index) -> index
  %x1 = "kern.load"(%p, %i1, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i2 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 1998"} : (index, index) -> index
  %x2 = "kern.load"(%p, %i2, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i3 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 2997"} : (index, index) -> index
  %x3 = "kern.load"(%p, %i3, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i4 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 3996"} : (index, index) -> index
  %x4 = "kern.load"(%p, %i4, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i5 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 4995"} : (index, index) -> index
  %x5 = "kern.load"(%p, %i5, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i6 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 5994"} : (index, index) -> index
  %x6 = "kern.load"(%p, %i6, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i7 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 6993"} : (index, index) -> index
  %x7 = "kern.load"(%p, %i7, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %i8 = "kern.index"(%row, %column) {expr = "v0*999 + v1 + 7992"} : (index, index) -> index
  %x8 = "kern.load"(%p, %i8, %true) : (!kern.ptr<f16>, index, i1) -> f16
  %s1 = arith.addf %x0, %x1 : f16
  %s2 = arith.addf %s1, %x2 : f16
  %s3 = arith.addf %s2, %x3 : f16
  %s4 = arith.addf %s3, %x4 : f16
  %s5 = arith.addf %s4, %x5 : f16
  %s6 = arith.addf %s5, %x6 : f16
  %s7 = arith.addf %s6, %x7 : f16
  %s8 = arith.addf %s7, %x8 : f16
  "kern.store"(%q, %i0, %true, %s8) {axes = [0, 1], kind = "unique"} : (!kern.ptr<f16>, index, i1, f16) -> ()
}) {sym_name = "a_window_runs_in_strips", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// No schedule could beat the rules' by the model's margin, so theirs stands.
// CHECK-LABEL: @a_copy_keeps_the_rules
// CHECK-NEXT: schedule: 40000000 spread over programs, {{[0-9]+}} to each; 4 warps
"kern.func"() ({
^bb0(%p: !kern.ptr<f16>, %q: !kern.ptr<f16>):
  %true = arith.constant true
  %size = arith.constant 40000000 : index
  %i = "kern.axis"(%size) {number = 0} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f16>, index, i1) -> f16
  "kern.store"(%q, %i, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f16>, index, i1, f16) -> ()
}) {sym_name = "a_copy_keeps_the_rules", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()
