// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --lower-indices | FileCheck %s

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK-NOT: : i64{{$}}
  // CHECK: arith.muli {{.*}} : i32
  // CHECK: %[[I:.*]] = arith.addi {{.*}} : i32
  // CHECK: "kern.load"(%arg0, %[[I]],
  %i = "kern.index"(%program, %lane) {expr = "v0*1024 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "offsets_below_2_to_the_31"
}) {sym_name = "offsets_below_2_to_the_31", facts = [{}], grid = "2097152", tile = [1024], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: arith.extsi
  // CHECK: arith.muli {{.*}} : i64
  // CHECK: %[[I:.*]] = arith.addi {{.*}} : i64
  // CHECK: "kern.load"(%arg0, %[[I]],
  %i = "kern.index"(%program, %lane) {expr = "v0*1024 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "one_program_more"
}) {sym_name = "one_program_more", facts = [{}], grid = "2097153", tile = [1024], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%fits: index, %large: index, %unknown: index):
  // CHECK: (%arg0: i32, %arg1: i64, %arg2: i64)
  // CHECK: %[[WIDE:.*]] = arith.extsi %arg0
  // CHECK: arith.cmpi slt, %[[WIDE]], %arg1 : i64
  %less = arith.cmpi slt, %fits, %large : index
  // CHECK-LABEL: sym_name = "arguments"
}) {sym_name = "arguments", facts = [{min = 0, max = 2147483647}, {min = 0, max = 2147483648}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: index, %m: index):
  // CHECK: %[[LANE:.*]] = "kern.lane"
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[BASE:.*]] = arith.addi %arg0, %arg1
  // CHECK-NEXT: arith.addi %[[BASE]], %[[LANE]]
  %i = "kern.index"(%lane, %n, %m) {expr = "v0 + v1 + v2"} : (index, index, index) -> index
  // CHECK-LABEL: sym_name = "uniform_terms_come_first"
}) {sym_name = "uniform_terms_come_first", facts = [{min = 0, max = 99}, {min = 0, max = 99}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK-NOT: arith.xori
  // CHECK: arith.divui
  %quotient = "kern.index"(%lane) {expr = "v0//3"} : (index) -> index
  // CHECK: arith.remui
  %remainder = "kern.index"(%lane) {expr = "v0 % 3"} : (index) -> index
  // CHECK-LABEL: sym_name = "division_of_a_natural_number"
}) {sym_name = "division_of_a_natural_number", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// It must round down, which neither signed nor unsigned division does.
"kern.func"() ({
^bb0(%n: index):
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[SIGN:.*]] = arith.shrsi
  // CHECK: %[[FLIPPED:.*]] = arith.xori %{{.*}}, %[[SIGN]]
  // CHECK: %[[QUOTIENT:.*]] = arith.divui %[[FLIPPED]]
  // CHECK: arith.xori %[[QUOTIENT]], %[[SIGN]]
  %quotient = "kern.index"(%n) {expr = "v0//3"} : (index) -> index
  // CHECK-LABEL: sym_name = "division_of_a_negative_number"
}) {sym_name = "division_of_a_negative_number", facts = [{min = -1, max = 7}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: i64):
  %ten = arith.constant 10 : index
  // CHECK: arith.minsi %arg0, {{.*}} : i64
  // CHECK: %[[VALID:.*]] = arith.maxsi {{.*}} : i64
  // CHECK: arith.trunci %[[VALID]] : i64 to i32
  %i = "kern.clamp"(%x, %ten) : (i64, index) -> index
  // CHECK-LABEL: sym_name = "clamp_comes_before_narrowing"
}) {sym_name = "clamp_comes_before_narrowing", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  %zero = arith.constant 0 : index
  %step = arith.constant 1024 : index
  %fits = arith.constant 2147482623 : index
  %overflows = arith.constant 2147482624 : index
  // CHECK: scf.for {{.*}} : i32 {
  scf.for %i = %zero to %fits step %step {
  }
  // CHECK: scf.for {{.*}} : i64 {
  scf.for %i = %zero to %overflows step %step {
  }
  // CHECK-LABEL: sym_name = "loop_counter_must_hold_its_last_step"
}) {sym_name = "loop_counter_must_hold_its_last_step", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// expected-error @below {{must be tiled before its indices are lowered}}
"kern.func"() ({
^bb0(%n: index):
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
}) {sym_name = "untiled", facts = [{}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: "kern.math"({{.*}}) {fn = "mulhi"}
  %i = "kern.index"(%program, %lane, %n) {expr = "(v0*256 + v1) % v2"} : (index, index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "small_divisor_by_its_reciprocal"
}) {sym_name = "small_divisor_by_its_reciprocal", facts = [{}, {min = 33, max = 64}], grid = "9", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK-NOT: mulhi
  // CHECK: arith.remui
  %i = "kern.index"(%program, %lane, %n) {expr = "(v0*256 + v1) % v2"} : (index, index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "large_divisor_by_division"
}) {sym_name = "large_divisor_by_division", facts = [{}, {min = 33, max = 65536}], grid = "9", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  // CHECK: %[[LANE:.*]] = "kern.lane"
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[ROW:.*]] = "kern.advance"(%arg0,
  // CHECK: "kern.load"(%[[ROW]], %[[LANE]],
  %i = "kern.index"(%program, %lane) {expr = "v0*127 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "ragged_row_is_added_to_the_pointer"
}) {sym_name = "ragged_row_is_added_to_the_pointer", facts = [{}], grid = "9", tile = [128], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %program = "kern.program_id"() {dim = 0} : () -> index
  // CHECK: %[[LANE:.*]] = "kern.lane"
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK-NOT: kern.advance
  // CHECK: "kern.load"(%arg0,
  %i = "kern.index"(%program, %lane) {expr = "v0*124 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "aligned_row_is_not"
}) {sym_name = "aligned_row_is_not", facts = [{}], grid = "9", tile = [128], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: "kern.load"(%arg0,
  // CHECK: %[[SHARED:.*]] = "kern.advance"(%arg0,
  // CHECK: "kern.load"(%[[SHARED]], %c40
  %i = "kern.index"(%lane) {expr = "v0*2"} : (index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %j = "kern.index"(%lane) {expr = "v0*2 + 40"} : (index) -> index
  %y = "kern.load"(%p, %j, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "a_constant_distance_is_added_last"
}) {sym_name = "a_constant_distance_is_added_last", facts = [{}], grid = "1", tile = [128], warps = 1} : () -> ()
