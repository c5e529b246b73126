// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --tile --canonicalize --cse | FileCheck %s

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  // CHECK-NOT: kern.axis
  // CHECK-DAG: "kern.program_id"
  // CHECK-DAG: "kern.lane"
  // CHECK: %[[LIVE:.*]] = arith.cmpi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK-NOT: kern.barrier
  // CHECK: "kern.store"(%arg1, %{{.*}}, %[[LIVE]],
  // CHECK: grid = "{{[^"]*a2[^"]*}}"
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %y = arith.addf %x, %x : f32
  "kern.store"(%q, %i, %true, %y) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "every_access_is_masked"
}) {sym_name = "every_access_is_masked", facts = [{multiple = 16}, {multiple = 16}, {min = 65537, max = 131072}]} : () -> ()

// -----

// Another thread may still have to load the old value.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  // CHECK: "kern.load"
  // CHECK: "kern.barrier"
  // CHECK: "kern.store"
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %y = arith.addf %x, %x : f32
  "kern.store"(%p, %i, %true, %y) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "update_in_place"
}) {sym_name = "update_in_place", facts = [{multiple = 16}, {multiple = 16}, {min = 65537, max = 131072}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 125 : index
  %row = "kern.axis"(%rows) {number = 0} : (index) -> index
  %column = "kern.axis"(%columns) {number = 1} : (index) -> index
  %i = "kern.index"(%row, %column) {expr = "v0*125 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK-NOT: scf.for
  // CHECK: %[[TERM:.*]] = arith.select
  // CHECK: "kern.reduce"(%[[TERM]]) {{.*}} kind = "sum"
  %total = "kern.reduce"(%x) {axes = [1], kind = "sum"} : (f32) -> f32
  "kern.store"(%q, %row, %true, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "short_rows_are_held"
}) {sym_name = "short_rows_are_held", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 125 : index
  %row = "kern.axis"(%rows) {number = 0} : (index) -> index
  %column = "kern.axis"(%columns) {number = 1} : (index) -> index
  %i = "kern.index"(%row, %column) {expr = "v0*125 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: %[[LOWEST:.*]] = arith.constant 0xFF800000 : f32
  // CHECK: %[[TERM:.*]] = arith.select %{{.*}}, %{{.*}}, %[[LOWEST]]
  // CHECK: "kern.reduce"(%[[TERM]]) {{.*}} kind = "max"
  %total = "kern.reduce"(%x) {axes = [1], kind = "max"} : (f32) -> f32
  "kern.store"(%q, %row, %true, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "dead_lanes_hold_the_identity"
}) {sym_name = "dead_lanes_hold_the_identity", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// -----

// Lanes are combined once, after the loop.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 4194304 : index
  %row = "kern.axis"(%rows) {number = 0} : (index) -> index
  %column = "kern.axis"(%columns) {number = 1} : (index) -> index
  %i = "kern.index"(%row, %column) {expr = "v0*4194304 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: %[[SUMS:.*]] = scf.for
  // CHECK: "kern.load"
  // CHECK-NOT: kern.reduce
  // CHECK: scf.yield
  // CHECK: "kern.reduce"(%[[SUMS]])
  %total = "kern.reduce"(%x) {axes = [1], kind = "sum"} : (f32) -> f32
  "kern.store"(%q, %row, %true, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "long_rows_loop"
}) {sym_name = "long_rows_loop", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>):
  %true = arith.constant true
  %rows = arith.constant 4096 : index
  %columns = arith.constant 128 : index
  %row = "kern.axis"(%rows) {number = 0} : (index) -> index
  %column = "kern.axis"(%columns) {number = 1} : (index) -> index
  %i = "kern.index"(%row, %column) {expr = "v0*128 + v1"} : (index, index) -> index
  %x = "kern.load"(%p, %i, %true) : (!kern.ptr<f32>, index, i1) -> f32
  // CHECK: kind = "max"
  // CHECK: fn = "{{.*}}exp"
  // CHECK: kind = "sum"
  // CHECK-NOT: kind = "softmax"
  %one = arith.constant 1.0 : f32
  %top, %total = "kern.reduce"(%x, %one) {axes = [1], kind = "softmax"} : (f32, f32) -> (f32, f32)
  "kern.store"(%q, %row, %true, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "softmax_is_rewritten"
}) {sym_name = "softmax_is_rewritten", facts = [{multiple = 16}, {multiple = 16}]} : () -> ()

// -----

// CUDA allows only 65,535 programs along those.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %q: !kern.ptr<f32>, %n: index):
  %true = arith.constant true
  %row = "kern.axis"(%n) {number = 0} : (index) -> index
  %column = "kern.axis"(%n) {number = 1} : (index) -> index
  %x = "kern.load"(%p, %row, %true) : (!kern.ptr<f32>, index, i1) -> f32
  %i = "kern.index"(%row, %column, %n) {expr = "v0*v2 + v1"} : (index, index, index) -> index
  "kern.store"(%q, %i, %true, %x) {axes = [0, 1], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK: grid = "{{[^,]*}}"
  // CHECK-LABEL: sym_name = "many_rows_stay_off_y_and_z"
}) {sym_name = "many_rows_stay_off_y_and_z", facts = [{multiple = 16}, {multiple = 16}, {min = 1073741825, max = 2147483648}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %x: f32):
  %true = arith.constant true
  %lane = "kern.lane"() {axis = 0} : () -> index
  "kern.store"(%p, %lane, %true, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK: grid = "3"
  // CHECK-LABEL: sym_name = "already_tiled"
}) {sym_name = "already_tiled", facts = [{}, {}], grid = "3", tile = [2], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%flag: i1):
  // expected-error @below {{'scf.if' op is not supported in an untiled kernel}}
  scf.if %flag {
  }
}) {sym_name = "control_flow", facts = [{}]} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %x: f32):
  %true = arith.constant true
  %zero = arith.constant 0 : index
  %n = arith.constant 100000 : index
  %i = "kern.axis"(%n) {number = 0} : (index) -> index
  // expected-error @below {{would update memory again along the axes [0]}}
  "kern.store"(%p, %zero, %true, %x) {axes = [], kind = "sum"} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "update_lacks_a_parallel_axis", facts = [{}, {}]} : () -> ()
