// RUN: pipeline-opt %s --split-input-file --verify-diagnostics --peel --eliminate-masks | FileCheck %s

// Peeling changes no mask, so `eliminate-masks` follows, to show what the split has made provable.

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 1025 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: %[[WHOLE:.*]] = arith.cmpi
  // CHECK: scf.if %[[WHOLE]]
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true{{.*}})
  // CHECK: "kern.store"(%arg0, %{{.*}}, %true
  // CHECK: } else {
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
  %n = arith.constant 1024 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK-NOT: scf.if
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "length_1024"
}) {sym_name = "length_1024", facts = [{}], grid = "4", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %n = arith.constant 255 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK-NOT: scf.if
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "no_tile_is_whole"
}) {sym_name = "no_tile_is_whole", facts = [{}], grid = "1", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK: scf.if
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true{{.*}})
  // CHECK: "kern.store"(%arg0, %{{.*}}, %true
  // CHECK: } else {
  // CHECK: %[[LIVE:.*]] = arith.cmpi slt
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK: "kern.store"(%arg0, %{{.*}}, %[[LIVE]],
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  "kern.store"(%p, %i, %live, %x) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "unknown_length"
}) {sym_name = "unknown_length", facts = [{}, {min = 1}], grid = "(a1 + 255)//256", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %n: index):
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*8 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %i, %n : index
  // CHECK-NOT: scf.if
  %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
  %total = "kern.reduce"(%x) {axes = [0], kind = "sum"} : (f32) -> f32
  "kern.store"(%p, %i, %live, %total) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "reduction_is_not_copied"
}) {sym_name = "reduction_is_not_copied", facts = [{}, {min = 1}], grid = "(a1 + 7)//8", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %zero = arith.constant 0 : index
  %step = arith.constant 256 : index
  %n = arith.constant 1025 : index
  %none = arith.constant 0.0 : f32
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: %[[INTERIOR:.*]] = scf.for %{{.*}} = %c0 to %c770 step %c256
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true)
  // CHECK: %[[ALL:.*]] = scf.for %{{.*}} = %c1024 to %c1025 step %c256 iter_args(%{{.*}} = %[[INTERIOR]])
  // CHECK: %[[LIVE:.*]] = arith.cmpi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %[[LIVE]])
  // CHECK: "kern.reduce"(%[[ALL]])
  %sums = scf.for %start = %zero to %n step %step iter_args(%sum = %none) -> f32 {
    %i = "kern.index"(%start, %lane) {expr = "v0 + v1"} : (index, index) -> index
    %live = arith.cmpi slt, %i, %n : index
    %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
    %next = arith.addf %sum, %x : f32
    scf.yield %next : f32
  }
  %total = "kern.reduce"(%sums) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "loop_over_1025"
}) {sym_name = "loop_over_1025", facts = [{}], grid = "1", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %zero = arith.constant 0 : index
  %step = arith.constant 256 : index
  %n = arith.constant 1024 : index
  %none = arith.constant 0.0 : f32
  %lane = "kern.lane"() {axis = 0} : () -> index
  // CHECK: scf.for
  // CHECK-NOT: scf.for
  %sums = scf.for %start = %zero to %n step %step iter_args(%sum = %none) -> f32 {
    %i = "kern.index"(%start, %lane) {expr = "v0 + v1"} : (index, index) -> index
    %live = arith.cmpi slt, %i, %n : index
    %x = "kern.load"(%p, %i, %live) : (!kern.ptr<f32>, index, i1) -> f32
    %next = arith.addf %sum, %x : f32
    scf.yield %next : f32
  }
  %total = "kern.reduce"(%sums) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "loop_over_1024"
}) {sym_name = "loop_over_1024", facts = [{}], grid = "1", tile = [256], warps = 1} : () -> ()

// -----

// Each program sums the 1000 columns that end at its row.
"kern.func"() ({
^bb0(%p: !kern.ptr<f32>):
  %zero = arith.constant 0 : index
  %step = arith.constant 256 : index
  %n = arith.constant 4096 : index
  %none = arith.constant 0.0 : f32
  %lane = "kern.lane"() {axis = 0} : () -> index
  %row = "kern.program_id"() {dim = 0} : () -> index
  %edge = "kern.index"(%row) {expr = "v0 - 1000"} : (index) -> index
  // CHECK: scf.for
  // CHECK-NOT: arith.cmpi
  // CHECK: scf.for
  // CHECK: arith.cmpi sgt
  // CHECK-NOT: arith.cmpi
  // CHECK: scf.for
  // CHECK-NOT: arith.cmpi
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true{{.*}})
  // CHECK: scf.for
  // CHECK: arith.cmpi sle
  // CHECK-NOT: arith.cmpi
  // CHECK: scf.for
  // CHECK-NOT: arith.cmpi
  %sums = scf.for %start = %zero to %n step %step iter_args(%sum = %none) -> f32 {
    %i = "kern.index"(%start, %lane) {expr = "v0 + v1"} : (index, index) -> index
    %after = arith.cmpi sgt, %i, %edge : index
    %before = arith.cmpi sle, %i, %row : index
    %kept = arith.andi %after, %before : i1
    %x = "kern.load"(%p, %i, %kept) : (!kern.ptr<f32>, index, i1) -> f32
    %next = arith.addf %sum, %x : f32
    scf.yield %next : f32
  }
  %total = "kern.reduce"(%sums) {axes = [0], kind = "sum"} : (f32) -> f32
  // CHECK-LABEL: sym_name = "band"
}) {sym_name = "band", facts = [{}], grid = "4096", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: !kern.ptr<f32>, %out: !kern.ptr<f32>):
  %true = arith.constant true
  %cut = arith.constant 300 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %j = "kern.index"(%i, %cut) {expr = "v0 - v1"} : (index, index) -> index
  %first = arith.cmpi slt, %i, %cut : index
  %second = arith.cmpi sge, %i, %cut : index
  // CHECK: scf.if
  // CHECK: "kern.load"(%arg0, %{{.*}}, %true
  // CHECK: "kern.load"(%arg1, %{{.*}}, %false
  // CHECK: } else {
  // CHECK: scf.if
  // CHECK: "kern.load"(%arg0, %{{.*}}, %false
  // CHECK: "kern.load"(%arg1, %{{.*}}, %true
  // CHECK: } else {
  // CHECK: arith.select
  %x = "kern.load"(%a, %i, %first) : (!kern.ptr<f32>, index, i1) -> f32
  %y = "kern.load"(%b, %j, %second) : (!kern.ptr<f32>, index, i1) -> f32
  %z = arith.select %first, %x, %y : f32
  "kern.store"(%out, %i, %true, %z) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "two_segments"
}) {sym_name = "two_segments", facts = [{}, {}, {}], grid = "4", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: !kern.ptr<f32>, %out: !kern.ptr<f32>):
  %true = arith.constant true
  %cut = arith.constant 100 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %lane = "kern.lane"() {axis = 0} : () -> index
  %i = "kern.index"(%program, %lane) {expr = "v0*256 + v1"} : (index, index) -> index
  %j = "kern.index"(%i, %cut) {expr = "v0 - v1"} : (index, index) -> index
  %first = arith.cmpi slt, %i, %cut : index
  %second = arith.cmpi sge, %i, %cut : index
  // CHECK-NOT: scf.if
  %x = "kern.load"(%a, %i, %first) : (!kern.ptr<f32>, index, i1) -> f32
  %y = "kern.load"(%b, %j, %second) : (!kern.ptr<f32>, index, i1) -> f32
  %z = arith.select %first, %x, %y : f32
  "kern.store"(%out, %i, %true, %z) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "segments_within_one_tile"
}) {sym_name = "segments_within_one_tile", facts = [{}, {}, {}], grid = "1", tile = [256], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %out: !kern.ptr<f32>):
  %rows = arith.constant 1001 : index
  %width = arith.constant 127 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %outer = "kern.lane"() {axis = 0} : () -> index
  %inner = "kern.lane"() {axis = 1} : () -> index
  %row = "kern.index"(%program, %outer) {expr = "v0*4 + v1"} : (index, index) -> index
  %i = "kern.index"(%row, %inner) {expr = "v0*127 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %row, %rows : index
  %inside = arith.cmpi slt, %inner, %width : index
  %both = arith.andi %live, %inside : i1
  // CHECK: scf.if
  %x = "kern.load"(%p, %i, %both) : (!kern.ptr<f32>, index, i1) -> f32
  %sum = "kern.reduce"(%x) {axes = [1], kind = "sum"} : (f32) -> f32
  "kern.store"(%out, %row, %live, %sum) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "whole_ragged_rows"
}) {sym_name = "whole_ragged_rows", facts = [{}, {}], grid = "251", tile = [4, 128], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %out: !kern.ptr<f32>):
  %rows = arith.constant 1001 : index
  %width = arith.constant 120 : index
  %program = "kern.program_id"() {dim = 0} : () -> index
  %outer = "kern.lane"() {axis = 0} : () -> index
  %inner = "kern.lane"() {axis = 1} : () -> index
  %row = "kern.index"(%program, %outer) {expr = "v0*4 + v1"} : (index, index) -> index
  %i = "kern.index"(%row, %inner) {expr = "v0*120 + v1"} : (index, index) -> index
  %live = arith.cmpi slt, %row, %rows : index
  %inside = arith.cmpi slt, %inner, %width : index
  %both = arith.andi %live, %inside : i1
  // CHECK-NOT: scf.if
  %x = "kern.load"(%p, %i, %both) : (!kern.ptr<f32>, index, i1) -> f32
  %sum = "kern.reduce"(%x) {axes = [1], kind = "sum"} : (f32) -> f32
  "kern.store"(%out, %row, %live, %sum) {axes = [0], kind = "unique"} : (!kern.ptr<f32>, index, i1, f32) -> ()
  // CHECK-LABEL: sym_name = "aligned_rows_have_few_masks"
}) {sym_name = "aligned_rows_have_few_masks", facts = [{}, {}], grid = "251", tile = [4, 128], warps = 1} : () -> ()
