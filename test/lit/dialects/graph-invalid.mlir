// RUN: pipeline-opt %s --split-input-file --verify-diagnostics

func.func @operand_is_no_tensor(%a: f32) {
  // expected-error @below {{expects a tensor, found f32}}
  %r = "graph.pointwise"(%a) {fn = "neg"} : (f32) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @unknown_element_type() {
  // expected-error @below {{cannot hold elements of type i3}}
  %r = "graph.constant"() {value = 1} : () -> !graph.tensor<"4", i3>
  return
}

// -----

func.func @size_is_no_expression() {
  // expected-error @below {{'4 +' is not an integer expression}}
  %r = "graph.constant"() {value = 1.0} : () -> !graph.tensor<"4 +", f32>
  return
}

// -----

func.func @missing_attribute(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{attribute "fn" is expected but not provided}}
  %r = "graph.pointwise"(%a) : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @integer_for_floats() {
  // expected-error @below {{expects a value of kind float}}
  %r = "graph.constant"() {value = 1} : () -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @float_for_integers() {
  // expected-error @below {{expects a value of kind int}}
  %r = "graph.constant"() {value = 1.0} : () -> !graph.tensor<"4", i64>
  return
}

// -----

func.func @iota_of_floats() {
  // expected-error @below {{expects a result of type i64}}
  %r = "graph.iota"() {map = "d0"} : () -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @iota_of_two_expressions() {
  // expected-error @below {{expects a map with 1 entries, found 2}}
  %r = "graph.iota"() {map = "d0, d0"} : () -> !graph.tensor<"4", i64>
  return
}

// -----

func.func @map_past_the_rank() {
  // expected-error @below {{has a map that names 'd1'}}
  %r = "graph.iota"() {map = "d1"} : () -> !graph.tensor<"4", i64>
  return
}

// -----

func.func @scalar_of_an_expression() {
  // expected-error @below {{expects the name of a symbol}}
  %r = "graph.scalar"() {symbol = "s0 + 1"} : () -> !graph.tensor<"", f32>
  return
}

// -----

func.func @scalar_with_a_shape() {
  // expected-error @below {{expects a 0-d result}}
  %r = "graph.scalar"() {symbol = "s0"} : () -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @scalar_of_halves() {
  // expected-error @below {{expects a result of type i64, f32 or f64}}
  %r = "graph.scalar"() {symbol = "s0"} : () -> !graph.tensor<"", f16>
  return
}

// -----

func.func @unknown_function(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{has the unknown function 'gelu'}}
  %r = "graph.pointwise"(%a) {fn = "gelu"} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @too_few_operands(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects 2 operands for 'add'}}
  %r = "graph.pointwise"(%a) {fn = "add"} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @sizes_differ(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"3", f32>) {
  // expected-error @below {{cannot broadcast [3] to [4]}}
  %r = "graph.pointwise"(%a, %b) {fn = "add"} : (!graph.tensor<"4", f32>, !graph.tensor<"3", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @symbol_is_not_one(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"s0", f32>) {
  // expected-error @below {{cannot broadcast [s0] to [4]}}
  %r = "graph.pointwise"(%a, %b) {fn = "add"} : (!graph.tensor<"4", f32>, !graph.tensor<"s0", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @rank_shrinks(%a: !graph.tensor<"1, 4", f32>) {
  // expected-error @below {{cannot broadcast [1, 4] to [4]}}
  %r = "graph.pointwise"(%a) {fn = "neg"} : (!graph.tensor<"1, 4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @bitcast_widens(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{cannot change the width}}
  %r = "graph.pointwise"(%a) {fn = "bitcast"} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", i64>
  return
}

// -----

func.func @comparison_gives_floats(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a result of type i1}}
  %r = "graph.pointwise"(%a, %b) {fn = "lt"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @condition_of_floats(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", f32>, %c: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a condition of type i1}}
  %r = "graph.pointwise"(%a, %b, %c) {fn = "select"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", f32>, !graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @mixed_types(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects one element type, found ['f32', 'i64']}}
  %r = "graph.pointwise"(%a, %b) {fn = "add"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", i64>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @math_on_halves(%a: !graph.tensor<"4", f16>) {
  // expected-error @below {{expects f32 or f64 for 'exp'}}
  %r = "graph.pointwise"(%a) {fn = "exp"} : (!graph.tensor<"4", f16>) -> !graph.tensor<"4", f16>
  return
}

// -----

func.func @view_with_a_short_map(%a: !graph.tensor<"4, 8", f32>) {
  // expected-error @below {{expects a map with 2 entries, found 1}}
  %r = "graph.view"(%a) {map = "d0"} : (!graph.tensor<"4, 8", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @view_names_an_index(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{has a map that names 'i0'}}
  %r = "graph.view"(%a) {map = "i0"} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @fill_of_another_type(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"", i64>) {
  // expected-error @below {{expects one element type}}
  %r = "graph.pad"(%a, %b) {map = "d0 - 1"} : (!graph.tensor<"4", f32>, !graph.tensor<"", i64>) -> !graph.tensor<"6", f32>
  return
}

// -----

func.func @fill_of_another_shape(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", f32>) {
  // expected-error @below {{cannot broadcast [4] to [6]}}
  %r = "graph.pad"(%a, %b) {map = "d0 - 1"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", f32>) -> !graph.tensor<"6", f32>
  return
}

// -----

func.func @cat_past_the_rank(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{cannot join along dimension 1}}
  %r = "graph.cat"(%a) {dim = 1} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @cat_of_nothing() {
  // expected-error @below {{expects at least one piece}}
  %r = "graph.cat"() {dim = 0} : () -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @cat_of_ragged_pieces(%a: !graph.tensor<"4, 8", f32>, %b: !graph.tensor<"4, 7", f32>) {
  // expected-error @below {{expects pieces that agree in every other dimension}}
  %r = "graph.cat"(%a, %b) {dim = 0} : (!graph.tensor<"4, 8", f32>, !graph.tensor<"4, 7", f32>) -> !graph.tensor<"8, 8", f32>
  return
}

// -----

func.func @cat_leaves_a_gap(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects pieces that fill the result}}
  %r = "graph.cat"(%a, %b) {dim = 0} : (!graph.tensor<"4", f32>, !graph.tensor<"4", f32>) -> !graph.tensor<"9", f32>
  return
}

// -----

func.func @gather_with_no_index(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a source and at least one index}}
  %r = "graph.gather"(%a) {map = "i0", limits = "4", policy = "wrap"} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @narrow_index(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", i32>) {
  // expected-error @below {{expects indices of type i64}}
  %r = "graph.gather"(%a, %b) {map = "i0", limits = "4", policy = "wrap"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", i32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @missing_limit(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects a limit for each index}}
  %r = "graph.gather"(%a, %b) {map = "i0", limits = "", policy = "wrap"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", i64>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @unknown_policy(%a: !graph.tensor<"4", f32>, %b: !graph.tensor<"4", i64>) {
  // expected-error @below {{has the unknown policy 'ignore'}}
  %r = "graph.gather"(%a, %b) {map = "i0", limits = "4", policy = "ignore"} : (!graph.tensor<"4", f32>, !graph.tensor<"4", i64>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @unknown_reduction(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{has the unknown kind 'median'}}
  %r = "graph.reduce"(%a) {kind = "median", dims = [0]} : (!graph.tensor<"4", f32>) -> !graph.tensor<"1", f32>
  return
}

// -----

func.func @argmax_with_no_position(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects 2 operands and results}}
  %r = "graph.reduce"(%a) {kind = "argmax", dims = [0]} : (!graph.tensor<"4", f32>) -> !graph.tensor<"1", f32>
  return
}

// -----

func.func @falling_dimensions(%a: !graph.tensor<"4, 8", f32>) {
  // expected-error @below {{expects distinct dimensions in rising order}}
  %r = "graph.reduce"(%a) {kind = "sum", dims = [1, 0]} : (!graph.tensor<"4, 8", f32>) -> !graph.tensor<"1, 1", f32>
  return
}

// -----

func.func @reduction_drops_its_dimension(%a: !graph.tensor<"4, 8", f32>) {
  // expected-error @below {{expects results of shape [4, 1]}}
  %r = "graph.reduce"(%a) {kind = "sum", dims = [1]} : (!graph.tensor<"4, 8", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @scan_past_the_rank(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{cannot scan along dimension 1}}
  %r = "graph.scan"(%a) {kind = "sum", dim = 1} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @formula_uses_a_later_step(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{has a formula whose step 't0' is not valid}}
  %r = "graph.scan"(%a) {kind = "(f32) -> (t0): t0 f32 = add a0 t1; t1 f32 = abs b0", dim = 0} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @formula_changes_the_type(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a formula that gives a state of the types that it takes}}
  %r = "graph.scan"(%a) {kind = "(f32) -> (t0): t0 i1 = lt a0 b0", dim = 0} : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @scan_shrinks(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{cannot change the shape}}
  %r = "graph.scan"(%a) {kind = "sum", dim = 0} : (!graph.tensor<"4", f32>) -> !graph.tensor<"1", f32>
  return
}

// -----

func.func @read_of_a_tensor(%a: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a buffer, found}}
  %r = "graph.read"(%a) : (!graph.tensor<"4", f32>) -> !graph.tensor<"4", f32>
  return
}

// -----

func.func @read_converts(%a: !host.buffer<"4", "1", f32, "cpu">) {
  // expected-error @below {{expects a result of type !graph.tensor<"4", f32>}}
  %r = "graph.read"(%a) : (!host.buffer<"4", "1", f32, "cpu">) -> !graph.tensor<"4", i64>
  return
}

// -----

func.func @write_converts(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects f32 elements}}
  "graph.write"(%a, %b) : (!host.buffer<"4", "1", f32, "cpu">, !graph.tensor<"4", i64>) -> ()
  return
}

// -----

func.func @scatter_with_no_mask(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !graph.tensor<"4", f32>) {
  // expected-error @below {{expects a buffer, values and a mask}}
  "graph.scatter"(%a, %b) {kind = "sum", map = "i0", limits = "4", policy = "wrap"} : (!host.buffer<"4", "1", f32, "cpu">, !graph.tensor<"4", f32>) -> ()
  return
}

// -----

func.func @unknown_scatter(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !graph.tensor<"4", f32>, %c: !graph.tensor<"4", i1>, %d: !graph.tensor<"4", i64>) {
  // expected-error @below {{has the unknown kind 'mean'}}
  "graph.scatter"(%a, %b, %c, %d) {kind = "mean", map = "i0", limits = "4", policy = "wrap"} : (!host.buffer<"4", "1", f32, "cpu">, !graph.tensor<"4", f32>, !graph.tensor<"4", i1>, !graph.tensor<"4", i64>) -> ()
  return
}

// -----

func.func @scatter_converts(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !graph.tensor<"4", i64>, %c: !graph.tensor<"4", i1>, %d: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects f32 elements}}
  "graph.scatter"(%a, %b, %c, %d) {kind = "sum", map = "i0", limits = "4", policy = "wrap"} : (!host.buffer<"4", "1", f32, "cpu">, !graph.tensor<"4", i64>, !graph.tensor<"4", i1>, !graph.tensor<"4", i64>) -> ()
  return
}

// -----

func.func @mask_of_integers(%a: !host.buffer<"4", "1", f32, "cpu">, %b: !graph.tensor<"4", f32>, %c: !graph.tensor<"4", i64>, %d: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects a mask of type i1}}
  "graph.scatter"(%a, %b, %c, %d) {kind = "sum", map = "i0", limits = "4", policy = "wrap"} : (!host.buffer<"4", "1", f32, "cpu">, !graph.tensor<"4", f32>, !graph.tensor<"4", i64>, !graph.tensor<"4", i64>) -> ()
  return
}

// -----

func.func @assertion_of_integers(%a: !graph.tensor<"4", i64>) {
  // expected-error @below {{expects a condition of type i1}}
  "graph.assert"(%a) {message = "no"} : (!graph.tensor<"4", i64>) -> ()
  return
}
