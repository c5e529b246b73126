// RUN: pipeline-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expects an ASCII identifier as its name}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "two words"} : () -> ()

// -----

// expected-error @below {{expects one block}}
"kern.func"() ({
}) {facts = [], sym_name = "no_block"} : () -> ()

// -----

// expected-error @below {{expects facts for each argument}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [], sym_name = "no_facts"} : () -> ()

// -----

// expected-error @below {{expects positive multiples}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{multiple = 0}], sym_name = "multiple_of_zero"} : () -> ()

// -----

// expected-error @below {{has malformed attributes}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{odd = 1}], sym_name = "unknown_fact"} : () -> ()

// -----

// expected-error @below {{expects a grid and warps}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "tile_alone", tile = [8]} : () -> ()

// -----

// expected-error @below {{expects a power of two, found 6}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "odd_tile", grid = "4", tile = [6], warps = 1} : () -> ()

// -----

// expected-error @below {{expects a power of two, found 3}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "odd_warps", grid = "4", tile = [8], warps = 3} : () -> ()

// -----

// expected-error @below {{expects a positive integer as its stages}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "no_stage", grid = "4", tile = [8], warps = 1, stages = 0} : () -> ()

// -----

// expected-error @below {{expects a positive integer as its registers}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "words", grid = "4", tile = [8], warps = 1, registers = "few"} : () -> ()

// -----

// expected-error @below {{expects a grid of one to three dimensions}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "deep_grid", grid = "1, 1, 1, 1", tile = [8], warps = 1} : () -> ()

// -----

// expected-error @below {{expects a grid over its arguments}}
"kern.func"() ({
^bb0(%n: index):
}) {facts = [{}], sym_name = "unknown_symbol", grid = "a1", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: index):
  // expected-error @below {{expects an untiled kernel}}
  %r = "kern.axis"(%a) {number = 0} : (index) -> index
}) {sym_name = "axis_after_tiling", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{expects an untiled kernel}}
  %r = "kern.part"() {axes = [0], count = 2} : () -> index
}) {sym_name = "part_after_tiling", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{expects a positive count}}
  %r = "kern.part"() {axes = [], count = 0} : () -> index
}) {sym_name = "no_parts", facts = []} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{names axes [0], but the kernel has []}}
  %r = "kern.part"() {axes = [0], count = 2} : () -> index
}) {sym_name = "part_of_an_unknown_axis", facts = []} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{names a dimension that the grid lacks}}
  %r = "kern.program_id"() {dim = 1} : () -> index
}) {sym_name = "program_past_the_grid", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{expects an integer result}}
  %r = "kern.program_id"() {dim = 0} : () -> f32
}) {sym_name = "float_program", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{names a dimension that the tile lacks}}
  %r = "kern.lane"() {axis = 1} : () -> index
}) {sym_name = "lane_past_the_tile", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{names a dimension that the tile lacks}}
  %r = "kern.lane"() {axis = 0} : () -> index
}) {sym_name = "lane_before_tiling", facts = []} : () -> ()

// -----

"kern.func"() ({
  // expected-error @below {{expects an integer result}}
  %r = "kern.lane"() {axis = 0} : () -> f32
}) {sym_name = "float_lane", facts = [], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: i32):
  // expected-error @below {{expects index operands}}
  %r = "kern.index"(%a) {expr = "v0"} : (i32) -> index
}) {sym_name = "index_of_integers", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: index):
  // expected-error @below {{expects an index result}}
  %r = "kern.index"(%a) {expr = "v0"} : (index) -> i32
}) {sym_name = "index_gives_an_integer", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: index):
  // expected-error @below {{has no operand for ['v1']}}
  %r = "kern.index"(%a) {expr = "v0 + v1"} : (index) -> index
}) {sym_name = "index_lacks_an_operand", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: i64):
  %zero = arith.constant 0 : index
  // expected-error @below {{expects a positive limit}}
  %r = "kern.clamp"(%a, %zero) : (i64, index) -> index
}) {sym_name = "clamp_to_nothing", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: !kern.ptr<f32>):
  // expected-error @below {{expects an index first}}
  %r = "kern.pick"(%a, %b) : (!kern.ptr<f32>, !kern.ptr<f32>) -> !kern.ptr<f32>
}) {sym_name = "pick_with_no_index", facts = [{}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: index, %b: !kern.ptr<f32>, %c: !kern.ptr<f16>):
  // expected-error @below {{expects pointers of its result's type}}
  %r = "kern.pick"(%a, %b, %c) : (index, !kern.ptr<f32>, !kern.ptr<f16>) -> !kern.ptr<f32>
}) {sym_name = "pick_among_two_types", facts = [{}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{has the unknown function 'gelu'}}
  %r = "kern.math"(%a) {fn = "gelu"} : (f32) -> f32
}) {sym_name = "unknown_function", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{expects 2 operands for 'pow'}}
  %r = "kern.math"(%a) {fn = "pow"} : (f32) -> f32
}) {sym_name = "too_few_operands", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: i64, %b: index, %c: i1):
  // expected-error @below {{expects a pointer, found i64}}
  %r = "kern.load"(%a, %b, %c) : (i64, index, i1) -> f32
}) {sym_name = "load_through_an_integer", facts = [{}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: f32, %c: i1):
  // expected-error @below {{expects an integer offset, found f32}}
  %r = "kern.load"(%a, %b, %c) : (!kern.ptr<f32>, f32, i1) -> f32
}) {sym_name = "float_offset", facts = [{}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i8):
  // expected-error @below {{expects a mask of type i1, found i8}}
  %r = "kern.load"(%a, %b, %c) : (!kern.ptr<f32>, index, i8) -> f32
}) {sym_name = "byte_mask", facts = [{}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i1):
  // expected-error @below {{expects a value of type f32}}
  %r = "kern.load"(%a, %b, %c) : (!kern.ptr<f32>, index, i1) -> f16
}) {sym_name = "load_converts", facts = [{}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i1, %d: f16):
  // expected-error @below {{expects a value of type f32}}
  "kern.store"(%a, %b, %c, %d) {kind = "unique", axes = [0]} : (!kern.ptr<f32>, index, i1, f16) -> ()
}) {sym_name = "store_converts", facts = [{}, {}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i1, %d: f32):
  // expected-error @below {{has the unknown kind 'mean'}}
  "kern.store"(%a, %b, %c, %d) {kind = "mean", axes = [0]} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "unknown_store", facts = [{}, {}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i1, %d: f32):
  // expected-error @below {{expects distinct axes in rising order}}
  "kern.store"(%a, %b, %c, %d) {kind = "unique", axes = [0, 0]} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "repeated_axis", facts = [{}, {}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: !kern.ptr<f32>, %b: index, %c: i1, %d: f32):
  // expected-error @below {{names axes [1], but the kernel has [0]}}
  "kern.store"(%a, %b, %c, %d) {kind = "unique", axes = [1]} : (!kern.ptr<f32>, index, i1, f32) -> ()
}) {sym_name = "axis_past_the_tile", facts = [{}, {}, {}, {}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

func.func @assert_on_the_host(%a: i1, %b: i1) {
  // expected-error @below {{expects to be inside a 'kern.func'}}
  "kern.assert"(%a, %b) {message = "m"} : (i1, i1) -> ()
  return
}

// -----

"kern.func"() ({
  // expected-error @below {{expects a tiled kernel}}
  "kern.barrier"() : () -> ()
}) {sym_name = "barrier_before_tiling", facts = []} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{has the unknown kind 'median'}}
  %r = "kern.reduce"(%a) {kind = "median", axes = [0]} : (f32) -> f32
}) {sym_name = "unknown_reduction", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{expects 2 operands for 'argmax'}}
  %r = "kern.reduce"(%a) {kind = "argmax", axes = [0]} : (f32) -> f32
}) {sym_name = "argmax_with_no_position", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{expects results of its operands' types}}
  %r = "kern.reduce"(%a) {kind = "sum", axes = [0]} : (f32) -> f64
}) {sym_name = "reduction_converts", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{expects at least one axis}}
  %r = "kern.reduce"(%a) {kind = "sum", axes = []} : (f32) -> f32
}) {sym_name = "reduction_over_nothing", facts = [{}], grid = "4", tile = [8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%a: f32):
  // expected-error @below {{expects one axis}}
  %r = "kern.scan"(%a) {kind = "sum", axes = [0, 1]} : (f32) -> f32
}) {sym_name = "scan_along_two_axes", facts = [{}], grid = "4", tile = [8, 8], warps = 1} : () -> ()

// -----

"kern.func"() ({
^bb0(%p: !kern.ptr<f32>, %i: i32):
  // expected-error @below {{expects pointers of one type}}
  %r = "kern.advance"(%p, %i) : (!kern.ptr<f32>, i32) -> !kern.ptr<f16>
}) {sym_name = "advance_changes_the_type", facts = [{}, {}], grid = "4", tile = [8], warps = 1} : () -> ()
