// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --print-ranges | FileCheck %s

"kern.func"() ({
  // CHECK: range = "[0, 3] multiple of 1"
  %program = "kern.program_id"() {dim = 0} : () -> index
  // CHECK: range = "[0, 7] multiple of 1"
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: range = "[0, 24] multiple of 8"
  %start = "kern.index"(%program) {expr = "v0*8"} : (index) -> index
  // CHECK: range = "[0, 31] multiple of 1"
  %i = arith.addi %start, %lane : index
  // CHECK: range = "[-1, 6] multiple of 1"
  %before = "kern.index"(%lane) {expr = "v0 - 1"} : (index) -> index
  // CHECK: range = "[-1, 3] multiple of 1"
  %floored = "kern.index"(%before) {expr = "v0//2"} : (index) -> index
  // CHECK: range = "[0, 3] multiple of 1"
  %wrapped = "kern.index"(%before) {expr = "v0 % 4"} : (index) -> index
  // CHECK-LABEL: sym_name = "programs_and_lanes"
}) {sym_name = "programs_and_lanes", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

// The least value is rounded up to the multiple.
"kern.func"() ({
^bb0(%n: index, %m: index):
  // CHECK: range = "[16, 64] multiple of 8"
  %known = "kern.index"(%n) {expr = "v0"} : (index) -> index
  // CHECK: range = "[-inf, inf] multiple of 1"
  %unknown = "kern.index"(%m) {expr = "v0"} : (index) -> index
  // CHECK: range = "[0, 63] multiple of 1"
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  // CHECK-LABEL: sym_name = "arguments"
}) {sym_name = "arguments", facts = [{min = 9, max = 64, multiple = 8}, {}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: i64):
  %ten = arith.constant 10 : index
  // CHECK: range = "[0, 9] multiple of 1"
  %clamped = "kern.clamp"(%x, %ten) : (i64, index) -> index
  // CHECK: range = "[-inf, inf] multiple of 1"
  %cast = arith.index_cast %x : i64 to index
  // CHECK-LABEL: sym_name = "values_from_memory"
}) {sym_name = "values_from_memory", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  %zero = arith.constant 0 : index
  %step = arith.constant 8 : index
  %whole = arith.constant 32 : index
  %ragged = arith.constant 33 : index
  scf.for %i = %zero to %whole step %step {
    // CHECK: range = "[0, 24] multiple of 8"
    %same = "kern.index"(%i) {expr = "v0"} : (index) -> index
  }
  scf.for %i = %zero to %ragged step %step {
    // CHECK: range = "[0, 32] multiple of 8"
    %same = "kern.index"(%i) {expr = "v0"} : (index) -> index
  }
  // CHECK-LABEL: sym_name = "loop_counters"
}) {sym_name = "loop_counters", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()
