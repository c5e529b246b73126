// RUN: pipeline-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expects an ASCII identifier as its name}}
"tt.func"() ({
  "tt.return"() : () -> ()
}) {sym_name = "two words", function_type = () -> ()} : () -> ()

// -----

// expected-error @below {{expects arguments of its function type}}
"tt.func"() ({
  "tt.return"() : () -> ()
}) {sym_name = "missing_argument", function_type = (i32) -> ()} : () -> ()

// -----

func.func @fourth_grid_axis() {
  // expected-error @below {{has an axis out of range}}
  %r = "tt.get_program_id"() {axis = 3 : i32} : () -> i32
  return
}

// -----

func.func @odd_range() {
  // expected-error @below {{expects a power of two, found 6}}
  %r = "tt.make_range"() {start = 0 : i32, end = 6 : i32} : () -> tensor<6xi32>
  return
}

// -----

func.func @range_of_another_length() {
  // expected-error @below {{expects tensor<4xi32>}}
  %r = "tt.make_range"() {start = 0 : i32, end = 4 : i32} : () -> tensor<8xi32>
  return
}

// -----

func.func @splat_converts(%a: i32) {
  // expected-error @below {{expects a scalar of the result's element type}}
  %r = "tt.splat"(%a) : (i32) -> tensor<8xf32>
  return
}

// -----

func.func @expands_elsewhere(%a: tensor<8xf32>) {
  // expected-error @below {{expects a result of shape [1, 8]}}
  %r = "tt.expand_dims"(%a) {axis = 0 : i32} : (tensor<8xf32>) -> tensor<8x1xf32>
  return
}

// -----

func.func @broadcast_from_four(%a: tensor<4xf32>) {
  // expected-error @below {{cannot broadcast [4] to [8]}}
  %r = "tt.broadcast"(%a) : (tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @scalar_offset(%a: tensor<8x!tt.ptr<f32>>, %b: i32) {
  // expected-error @below {{expects one shape, found [(), (8,)]}}
  %r = "tt.addptr"(%a, %b) : (tensor<8x!tt.ptr<f32>>, i32) -> tensor<8x!tt.ptr<f32>>
  return
}

// -----

func.func @bitcast_reshapes(%a: tensor<4xf32>) {
  // expected-error @below {{expects one shape, found [(4,), (8,)]}}
  %r = "tt.bitcast"(%a) : (tensor<4xf32>) -> tensor<8xi32>
  return
}

// -----

func.func @division_of_two_shapes(%a: tensor<8xf32>, %b: tensor<4xf32>) {
  // expected-error @below {{expects one shape, found [(4,), (8,)]}}
  %r = "tt.precise_divf"(%a, %b) : (tensor<8xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @product_of_two_shapes(%a: tensor<8xi32>, %b: tensor<4xi32>) {
  // expected-error @below {{expects one shape, found [(4,), (8,)]}}
  %r = "tt.mulhiui"(%a, %b) : (tensor<8xi32>, tensor<4xi32>) -> tensor<8xi32>
  return
}

// -----

func.func @call_reshapes(%a: tensor<4xf32>) {
  // expected-error @below {{expects one shape, found [(4,), (8,)]}}
  %r = "tt.extern_elementwise"(%a) {symbol = "__nv_expf"} : (tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @load_with_no_pointer() {
  // expected-error @below {{expects one to three operands}}
  %r = "tt.load"() : () -> tensor<8xf32>
  return
}

// -----

func.func @load_converts(%a: tensor<8x!tt.ptr<f32>>) {
  // expected-error @below {{expects pointers of type !tt.ptr<i32>}}
  %r = "tt.load"(%a) : (tensor<8x!tt.ptr<f32>>) -> tensor<8xi32>
  return
}

// -----

func.func @mask_of_integers(%a: tensor<8x!tt.ptr<f32>>, %b: tensor<8xi32>) {
  // expected-error @below {{expects a mask of type i1}}
  %r = "tt.load"(%a, %b) : (tensor<8x!tt.ptr<f32>>, tensor<8xi32>) -> tensor<8xf32>
  return
}

// -----

func.func @store_with_no_value(%a: tensor<8x!tt.ptr<f32>>) {
  // expected-error @below {{expects two or three operands}}
  "tt.store"(%a) : (tensor<8x!tt.ptr<f32>>) -> ()
  return
}

// -----

func.func @atomic_with_no_value(%a: tensor<8x!tt.ptr<f32>>) {
  // expected-error @below {{expects two or three operands}}
  %r = "tt.atomic_rmw"(%a) {atomic_rmw_op = 5 : i32} : (tensor<8x!tt.ptr<f32>>) -> tensor<8xf32>
  return
}

// -----

func.func @unknown_atomic(%a: tensor<8x!tt.ptr<f32>>, %b: tensor<8xf32>) {
  // expected-error @below {{has an unknown kind}}
  %r = "tt.atomic_rmw"(%a, %b) {atomic_rmw_op = 99 : i32} : (tensor<8x!tt.ptr<f32>>, tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @swap_converts(%a: tensor<8x!tt.ptr<f32>>, %b: tensor<8xi32>, %c: tensor<8xi32>) {
  // expected-error @below {{expects pointers of type !tt.ptr<i32>}}
  %r = "tt.atomic_cas"(%a, %b, %c) : (tensor<8x!tt.ptr<f32>>, tensor<8xi32>, tensor<8xi32>) -> tensor<8xi32>
  return
}

// -----

func.func @assert_of_integers(%a: tensor<8xi32>) {
  // expected-error @below {{expects a condition of type i1}}
  "tt.assert"(%a) {message = "m"} : (tensor<8xi32>) -> ()
  return
}

// -----

func.func @missing_result(%a: tensor<8xf32>) {
  // expected-error @below {{expects a result for each operand}}
  "tt.reduce"(%a) ({
  ^bb0(%x: f32, %y: f32):
    "tt.reduce.return"(%x) : (f32) -> ()
  }) {axis = 0 : i32} : (tensor<8xf32>) -> ()
  return
}

// -----

func.func @axis_past_the_rank(%a: tensor<8xf32>) {
  // expected-error @below {{has an axis out of range}}
  %r = "tt.reduce"(%a) ({
  ^bb0(%x: f32, %y: f32):
    "tt.reduce.return"(%x) : (f32) -> ()
  }) {axis = 1 : i32} : (tensor<8xf32>) -> f32
  return
}

// -----

func.func @combiner_of_one_value(%a: tensor<8xf32>) {
  // expected-error @below {{expects a region with two arguments for each operand}}
  %r = "tt.scan"(%a) ({
  ^bb0(%x: f32):
    "tt.scan.return"(%x) : (f32) -> ()
  }) {axis = 0 : i32} : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @reduce_returns_nothing(%a: tensor<8xf32>) {
  %r = "tt.reduce"(%a) ({
  ^bb0(%x: f32, %y: f32):
    // expected-error @below {{expects at least one operand}}
    "tt.reduce.return"() : () -> ()
  }) {axis = 0 : i32} : (tensor<8xf32>) -> f32
  return
}

// -----

func.func @scan_returns_nothing(%a: tensor<8xf32>) {
  %r = "tt.scan"(%a) ({
  ^bb0(%x: f32, %y: f32):
    // expected-error @below {{expects at least one operand}}
    "tt.scan.return"() : () -> ()
  }) {axis = 0 : i32} : (tensor<8xf32>) -> tensor<8xf32>
  return
}
