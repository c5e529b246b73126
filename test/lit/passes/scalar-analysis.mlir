// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --scalar-analysis | FileCheck %s

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  // CHECK: kern.program_id{{.*}}varies = []
  %program = "kern.program_id"() {dim = 0} : () -> index
  // CHECK: kern.lane{{.*}}varies = [0]
  %row = "kern.lane"() {axis = 0} : () -> index
  // CHECK: kern.lane{{.*}}varies = [1]
  %column = "kern.lane"() {axis = 1} : () -> index
  // CHECK: kern.load{{.*}}varies = []
  %scalar = "kern.load"(%p, %program, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: kern.load{{.*}}varies = [0]
  %per_row = "kern.load"(%p, %row, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %live = arith.cmpi slt, %column, %n : index
  // CHECK: kern.load{{.*}}varies = [1]
  %masked = "kern.load"(%p, %program, %live) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: arith.mulf{{.*}}varies = [0]
  %scaled = arith.mulf %per_row, %scalar : f32
  // CHECK: arith.addf{{.*}}varies = [0, 1]
  %both = arith.addf %scaled, %masked : f32
  // CHECK: kern.reduce{{.*}}varies = [0]
  %total = "kern.reduce"(%both) {axes = [1], kind = "sum"} : (f32) -> f32
  // CHECK: kern.scan{{.*}}varies = [1]
  %running = "kern.scan"(%scalar) {axes = [1], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "a_load_varies_as_its_address_and_mask"
}) {sym_name = "a_load_varies_as_its_address_and_mask", facts = [{}, {}], grid = "1", tile = [4, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // CHECK: kern.lane{{.*}}varies = []
  %row = "kern.lane"() {axis = 0} : () -> index
  // CHECK: kern.lane{{.*}}varies = [1]
  %column = "kern.lane"() {axis = 1} : () -> index
  // CHECK-LABEL: sym_name = "a_single_lane_is_uniform"
}) {sym_name = "a_single_lane_is_uniform", facts = [], grid = "1", tile = [1, 2], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: index):
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %last:3 = scf.for %i = %zero to %n step %one iter_args(%a = %zero, %b = %zero, %count = %zero)
      -> (index, index, index) {
    // The lane reaches %a only in the third iteration, through %b.
    // CHECK: arith.muli{{.*}}varies = [0]
    %square = arith.muli %a, %a : index
    // CHECK: arith.addi{{.*}}varies = []
    %next = arith.addi %count, %i : index
    scf.yield %b, %lane, %next : index, index, index
  }
  // CHECK-LABEL: sym_name = "carried_values_widen"
}) {sym_name = "carried_values_widen", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: index, %flag: i1):
  %lane = "kern.lane"() {axis = 0} : () -> index
  %either = scf.if %flag -> index {
    scf.yield %n : index
  } else {
    scf.yield %lane : index
  }
  // CHECK: arith.addi{{.*}}varies = [0]
  %sum = arith.addi %either, %n : index
  // CHECK-LABEL: sym_name = "branches_join"
}) {sym_name = "branches_join", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: index):
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  // expected-error @below {{must be the same in every lane, but varies along [0]}}
  scf.if %live {
  }
}) {sym_name = "divergent_branch", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: index):
  %lane = "kern.lane"() {axis = 0} : () -> index
  // expected-error @below {{must be the same in every lane, but varies along [0]}}
  scf.for %i = %lane to %n step %n {
  }
}) {sym_name = "divergent_loop", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{'scf.execute_region' op is not supported in a kernel}}
  scf.execute_region {
    scf.yield
  }
}) {sym_name = "unknown_region", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()
