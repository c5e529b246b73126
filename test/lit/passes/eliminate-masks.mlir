// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --eliminate-masks | FileCheck %s

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 1024 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK-NOT: arith.cmpi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true)
  // CHECK: "kern.store"(%arg0, %{{.*}}, %true,
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "length_1024"
}) {sym_name = "length_1024", facts = [{}], grid = "4", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 1025 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK: "kern.store"(%arg0, %{{.*}}, %[[LIVE]],
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "length_1025"
}) {sym_name = "length_1025", facts = [{}], grid = "5", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 1023 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK: "kern.store"(%arg0, %{{.*}}, %[[LIVE]],
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "length_1023"
}) {sym_name = "length_1023", facts = [{}], grid = "4", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK-NOT: arith.cmpi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true)
  // CHECK: "kern.store"(%arg0, %{{.*}}, %true,
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "facts_allow_only_1024"
}) {sym_name = "facts_allow_only_1024", facts = [{}, {min = 1017, max = 1024, multiple = 8}], grid = "(a1 + 255)//256", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK: "kern.store"(%arg0, %{{.*}}, %[[LIVE]],
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "facts_also_allow_1016"
}) {sym_name = "facts_also_allow_1016", facts = [{}, {min = 1016, max = 1024, multiple = 8}], grid = "(a1 + 255)//256", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  // CHECK: "kern.load"(%arg0, %{{.*}}, %false)
  %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "never_true"
}) {sym_name = "never_true", facts = [{}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %eight = arith.constant 8 : index
  %row = "kern.lane"() {axis = 0} : () -> index
  %column = "kern.lane"() {axis = 1} : () -> index
  %i = "kern.index"(%row, %column) {expr = "v0*8 + v1"} : (index, index) -> index
  // CHECK: %[[ROW:.*]] = arith.cmpi slt, %{{.*}}, %arg1
  %row_live = arith.cmpi slt, %row, %n : index
  // CHECK-NOT: arith.cmpi
  %column_live = arith.cmpi slt, %column, %eight : index
  %live = arith.andi %row_live, %column_live : i1
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[ROW]])
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "only_the_proved_conjunct_goes"
}) {sym_name = "only_the_proved_conjunct_goes", facts = [{}, {}], grid = "1", tile = [4, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %seven = arith.constant 7 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %whole = arith.cmpi slt, %seven, %n : index
  scf.if %whole {
    %live = arith.cmpi slt, %lane, %n : index
    // CHECK: "kern.load"(%arg0, %{{.*}}, %true)
    %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  } else {
    // CHECK: %[[LIVE:.*]] = arith.cmpi
    %live = arith.cmpi slt, %lane, %n : index
    // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
    %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  }
  // CHECK-LABEL: sym_name = "proved_by_the_branch"
}) {sym_name = "proved_by_the_branch", facts = [{}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// The first lane reads that address anyway. Dead lanes must still add nothing to it.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[LIVE:.*]] = arith.cmpi
  %live = arith.cmpi slt, %lane, %n : index
  // CHECK: "kern.load"(%arg0, %c0, %true)
  %x = "kern.load"(%p, %zero, %live) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: "kern.store"(%arg0, %c0, %[[LIVE]],
  "kern.store"(%p, %zero, %live, %x) {axes = [0], kind = "sum"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "uniform_load_but_not_store"
}) {sym_name = "uniform_load_but_not_store", facts = [{}, {min = 1}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[LIVE:.*]] = arith.cmpi
  %live = arith.cmpi slt, %lane, %n : index
  // CHECK: "kern.load"(%arg0, %c0, %[[LIVE]])
  %x = "kern.load"(%p, %zero, %live) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "uniform_load_with_perhaps_no_live_lane"
}) {sym_name = "uniform_load_with_perhaps_no_live_lane", facts = [{}, {min = 0}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// The first lane meets one condition, but perhaps no lane meets both.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index, %m: index):
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  %late = arith.cmpi slt, %m, %lane : index
  // CHECK: %[[BOTH:.*]] = arith.andi
  %both = arith.andi %live, %late : i1
  // CHECK: "kern.load"(%arg0, %c0, %[[BOTH]])
  %x = "kern.load"(%p, %zero, %both) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-LABEL: sym_name = "uniform_load_tied_to_another_condition"
}) {sym_name = "uniform_load_tied_to_another_condition", facts = [{}, {min = 1}, {}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %fill = arith.constant 0.0 : f32
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  %relu = arith.maximumf %x, %fill : f32
  %y = arith.mulf %relu, %x : f32
  // CHECK: %[[SQUARE:.*]] = arith.mulf
  // CHECK-NOT: arith.select
  // CHECK: "kern.reduce"(%[[SQUARE]])
  %term = arith.select %live, %y, %fill : f32
  %total = "kern.reduce"(%term) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "dead_lanes_hold_zero"
}) {sym_name = "dead_lanes_hold_zero", facts = [{}, {min = 1}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %fill = arith.constant 0.0 : f32
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  %y = "kern.math"(%x) {fn = "exp"} : (f32) -> f32
  // CHECK: %[[TERM:.*]] = arith.select
  // CHECK: "kern.reduce"(%[[TERM]])
  %term = arith.select %live, %y, %fill : f32
  %total = "kern.reduce"(%term) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "dead_lanes_hold_one"
}) {sym_name = "dead_lanes_hold_one", facts = [{}, {min = 1}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %fill = arith.constant -0.0 : f32
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  %x = "kern.load"(%p, %lane, %live) : (!kern.ptr<f32>, index, i1) -> f32
  %y = arith.mulf %x, %x : f32
  // CHECK: %[[TERM:.*]] = arith.select
  // CHECK: "kern.reduce"(%[[TERM]])
  %term = arith.select %live, %y, %fill : f32
  %total = "kern.reduce"(%term) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "fill_is_negative_zero"
}) {sym_name = "fill_is_negative_zero", facts = [{}, {min = 1}], grid = "1", tile = [8], warps = 1} : () -> ()

// -----

// Once the load is unmasked, dead lanes hold data, and the sum must not count them.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %fill = arith.constant 0.0 : f32
  %zero = arith.constant 0 : index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %live = arith.cmpi slt, %lane, %n : index
  %x = "kern.load"(%p, %zero, %live) : (!kern.ptr<f32>, index, i1) -> f32
  %y = arith.mulf %x, %x : f32
  // CHECK: "kern.load"(%arg0, %c0, %true)
  // CHECK: %[[TERM:.*]] = arith.select
  // CHECK: "kern.reduce"(%[[TERM]])
  %term = arith.select %live, %y, %fill : f32
  %total = "kern.reduce"(%term) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "sum_of_an_expanded_value"
}) {sym_name = "sum_of_an_expanded_value", facts = [{}, {min = 1}], grid = "1", tile = [8], warps = 1} : () -> ()
