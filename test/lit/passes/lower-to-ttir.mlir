// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --lower-to-ttir | FileCheck %s

// Triton takes only powers of two as divisors, so a multiple of 24 claims 8.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: i32):
  // CHECK: "tt.func"
  // CHECK-NEXT: (%arg0: !tt.ptr<f32>, %arg1: !tt.ptr<f32>, %arg2: i32)
  // CHECK: "tt.get_program_id"() {axis = 1 : i32}
  %program = "kern.program_id"() {dim = 1} : () -> i32
  // CHECK-NEXT: "tt.return"
  // CHECK-NEXT: arg_attrs = [{tt.divisibility = 16 : i32}, {}, {tt.divisibility = 8 : i32}]
  // CHECK-SAME: kern.grid = "a2, 2", kern.warps = 1
  // CHECK-LABEL: sym_name = "signature"
}) {sym_name = "signature", facts = [{multiple = 16}, {}, {multiple = 24}], grid = "a2, 2", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: i32):
  %true = arith.constant true
  // CHECK-NOT: tensor
  // CHECK: "tt.load"({{.*}} : (!tt.ptr<f32>) -> f32
  %x = "kern.load"(%p, %n, %true) : (!kern.ptr<f32>, i32, i1) -> f32
  // CHECK-LABEL: sym_name = "uniform_load_is_a_scalar"
}) {sym_name = "uniform_load_is_a_scalar", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // CHECK: "tt.load"({{.*}} : (tensor<8x!tt.ptr<f32>>) -> tensor<8xf32>
  %x = "kern.load"(%p, %lane, %true) : (!kern.ptr<f32>, i32, i1) -> f32
  // CHECK: "tt.store"({{.*}} : (tensor<8x!tt.ptr<f32>>, tensor<8xf32>) -> ()
  "kern.store"(%p, %lane, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, i32, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "unmasked_access"
}) {sym_name = "unmasked_access", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: i32):
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt, {{.*}} : tensor<8xi32>
  %live = arith.cmpi slt, %lane, %n : i32
  // CHECK: %[[ZERO:.*]] = arith.constant 0.0
  // CHECK: %[[ZEROS:.*]] = "tt.splat"(%[[ZERO]])
  // CHECK: %[[X:.*]] = "tt.load"(%{{.*}}, %[[LIVE]], %[[ZEROS]])
  %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, i32, i1) -> f32
  // CHECK: "tt.store"(%{{.*}}, %[[X]], %[[LIVE]])
  "kern.store"(%p, %lane, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, i32, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "masked_access"
}) {sym_name = "masked_access", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  %row = "kern.lane"() {axis = 0} : () -> i32
  %column = "kern.lane"() {axis = 1} : () -> i32
  // CHECK: arith.muli {{.*}} : tensor<4xi32>
  %start = arith.muli %row, %row : i32
  // CHECK: "tt.expand_dims"({{.*}} -> tensor<4x1xi32>
  // CHECK: "tt.expand_dims"({{.*}} -> tensor<1x8xi32>
  // CHECK: arith.addi {{.*}} : tensor<4x8xi32>
  %i = arith.addi %start, %column : i32
  // CHECK-LABEL: sym_name = "values_have_only_their_own_axes"
}) {sym_name = "values_have_only_their_own_axes", facts = [], grid = "1", tile = [4, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: f32, %y: f64):
  // CHECK: "tt.precise_divf"(%arg0, %arg0)
  %exact = arith.divf %x, %x : f32
  // CHECK-NEXT: arith.divf %arg1, %arg1 : f64
  %double = arith.divf %y, %y : f64
  // CHECK-NEXT: arith.addf %arg0, %arg0 : f32
  %flagged = arith.addf %x, %x fastmath<fast> : f32
  // CHECK-NEXT: symbol = "__nv_expf"
  %single_exp = "kern.math"(%x) {fn = "exp"} : (f32) -> f32
  // CHECK-NEXT: symbol = "__nv_exp"
  %double_exp = "kern.math"(%y) {fn = "exp"} : (f64) -> f64
  // CHECK-NEXT: symbol = "__nv_fsqrt_rn"
  %root = "kern.math"(%x) {fn = "sqrt"} : (f32) -> f32
  // CHECK-NOT: arith.negf
  %negated = arith.negf %x : f32
  // CHECK: "tt.bitcast"(%arg0)
  %bits = arith.bitcast %x : f32 to i32
  // CHECK-LABEL: sym_name = "arithmetic_is_exact"
}) {sym_name = "arithmetic_is_exact", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// A fast division takes the reciprocal before it is broadcast, and an exact one only where that is
// exact too.
"kern.func"() ({
^bb0(%x: f32, %y: f64):
  %lane = "kern.lane"() {axis = 0} : () -> i32
  %lanes = arith.sitofp %lane : i32 to f32
  // CHECK: %[[R:.*]] = "tt.elementwise_inline_asm"(%arg0) {asm_string = "rcp.approx.ftz.f32
  // CHECK-NEXT: "tt.splat"(%[[R]])
  // CHECK-NEXT: arith.mulf
  %fast = "kern.math"(%lanes, %x) {fn = "fast_div"} : (f32, f32) -> f32
  %four = arith.constant 4.0 : f32
  %five = arith.constant 5.0 : f32
  // CHECK: %[[QUARTER:.*]] = arith.constant 2.500000e-01 : f32
  // CHECK-NEXT: arith.mulf %arg0, %[[QUARTER]]
  %quarter = arith.divf %x, %four : f32
  // CHECK-NEXT: "tt.precise_divf"
  %fifth = arith.divf %x, %five : f32
  // CHECK-NEXT: symbol = "__nv_tanh"
  %double = "kern.math"(%y) {fn = "fast_tanh"} : (f64) -> f64
  // CHECK-LABEL: sym_name = "reciprocals"
}) {sym_name = "reciprocals", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: f32, %half: bf16):
  // CHECK: arith.extf %arg1
  %widened = arith.extf %half : bf16 to f32
  %narrow = arith.truncf %x : f32 to bf16
  // CHECK: "tt.elementwise_inline_asm"(%arg0) {asm_string = "cvt.rn.bf16x2.f32
  %rounded = arith.extf %narrow : bf16 to f32
  // CHECK-LABEL: sym_name = "widening_bfloat16"
}) {sym_name = "widening_bfloat16", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// Each lane counts, even where all hold the same value.
"kern.func"() ({
^bb0(%x: f32):
  // CHECK: %[[ALL:.*]] = "tt.splat"(%arg0) : (f32) -> tensor<8xf32>
  // CHECK: "tt.reduce"(%[[ALL]])
  // CHECK: arith.addf
  // CHECK: {axis = 0 : i32} : (tensor<8xf32>) -> f32
  %total = "kern.reduce"(%x) {axes = [1], kind = "sum"} : (f32) -> f32
  // CHECK: "tt.scan"
  // CHECK: (tensor<4xf32>) -> tensor<4xf32>
  %running = "kern.scan"(%x) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "reduction_of_a_uniform_value"
}) {sym_name = "reduction_of_a_uniform_value", facts = [{}], grid = "1", tile = [4, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: f32):
  // CHECK-NOT: tt.reduce
  %total = "kern.reduce"(%x) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "reduction_over_one_lane"
}) {sym_name = "reduction_over_one_lane", facts = [{}], grid = "1", tile = [1], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: i32):
  // CHECK: %[[SECOND:.*]] = arith.cmpi eq, %arg2, %c1_i32
  // CHECK: arith.select %[[SECOND]], %arg1, %arg0 : !tt.ptr<f32>
  %either = "kern.pick"(%n, %p, %q) : (i32, !kern.ptr<f32>, !kern.ptr<f32>) -> !kern.ptr<f32>
  // CHECK-LABEL: sym_name = "pick"
}) {sym_name = "pick", facts = [{}, {}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %x: f32):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // CHECK: "tt.atomic_rmw"({{.*}} {atomic_rmw_op = 5 : i32
  // CHECK-NOT: scf.while
  "kern.store"(%p, %lane, %true, %x) {axes = [0], kind = "sum"} : (!kern.ptr<f32>, i32, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "atomic_sum"
}) {sym_name = "atomic_sum", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// The hardware has no such atomic.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %x: f32):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // CHECK-NOT: tt.atomic_rmw
  // CHECK: scf.while
  // CHECK: arith.mulf
  // CHECK: "tt.atomic_cas"
  "kern.store"(%p, %lane, %true, %x) {axes = [0], kind = "prod"} : (!kern.ptr<f32>, i32, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "atomic_product"
}) {sym_name = "atomic_product", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%valid: i1, %live: i1):
  // CHECK: %[[HOLDS:.*]] = arith.select %arg1, %arg0, %true
  // CHECK: "tt.assert"(%[[HOLDS]]) {message = "out of range"}
  "kern.assert"(%valid, %live) {message = "out of range"} : (i1, i1) -> ()
  // CHECK: gpu.barrier
  "kern.barrier"() : () -> ()
  // CHECK-LABEL: sym_name = "assertion_spares_dead_lanes"
}) {sym_name = "assertion_spares_dead_lanes", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%n: i32):
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // CHECK: %[[FIRST:.*]] = "tt.splat"(%arg0)
  // CHECK: scf.for {{.*}} iter_args(%{{.*}} = %[[FIRST]], %{{.*}} = %arg0) -> (tensor<8xi32>, i32)
  %last:2 = scf.for %i = %n to %n step %n iter_args(%a = %n, %b = %n) -> (i32, i32) : i32 {
    scf.yield %lane, %i : i32, i32
  }
  // CHECK-LABEL: sym_name = "carried_value_takes_its_widest_shape"
}) {sym_name = "carried_value_takes_its_widest_shape", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// expected-error @below {{must be tiled before it is lowered}}
"kern.func"() ({
^bb0(%n: index):
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
}) {sym_name = "untiled", facts = [{}]} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{has a value of type index; run lower-indices first}}
  %lane = "kern.lane"() {axis = 0} : () -> index
}) {sym_name = "indices_remain", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{is not supported in a kernel}}
  %none = "host.constant"() {key = ""} : () -> !host.object
}) {sym_name = "unknown_op", facts = [], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: f16):
  // expected-error @below {{has no function 'exp' on f16}}
  %e = "kern.math"(%x) {fn = "exp"} : (f16) -> f16
}) {sym_name = "math_on_halves", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%x: f32):
  // expected-error @below {{of kind 'softmax' must be rewritten by tile}}
  %s:2 = "kern.reduce"(%x, %x) {axes = [0], kind = "softmax"} : (f32, f32) -> (f32, f32)
}) {sym_name = "softmax_remains", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %x: f32):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> i32
  // expected-error @below {{has an operand that varies along [0], which it does not name}}
  "kern.store"(%p, %lane, %true, %x) {axes = [1], kind = "unique"} : (!kern.ptr<f32>, i32, i1, f32) -> ()
}) {sym_name = "store_lacks_an_axis", facts = [{}, {}], grid = "1", tile = [4, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %ragged: i32, %aligned: i32):
  // CHECK: %[[BELOW:.*]] = arith.minsi %arg1, %c128
  // CHECK: %[[WITHIN:.*]] = arith.maxsi %[[BELOW]], %c113
  // CHECK: "tt.addptr"(%arg0, %[[WITHIN]])
  // CHECK-NEXT: "tt.addptr"(%arg0, %arg2)
  %a = "kern.advance"(%p, %ragged) : (!kern.ptr<f32>, i32) -> !kern.ptr<f32>
  %b = "kern.advance"(%p, %aligned) : (!kern.ptr<f32>, i32) -> !kern.ptr<f32>
  // CHECK-LABEL: sym_name = "range_of_a_ragged_row"
}) {sym_name = "range_of_a_ragged_row", facts = [{}, {min = 113, max = 128}, {min = 113, max = 128, multiple = 8}], fine = [1, 2], grid = "1", tile = [8], warps = 1} : () -> ()
