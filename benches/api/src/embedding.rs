//! The embedding that the API answers with.

/// A JSON list of 1,536 numbers.
pub fn numbers() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let numbers: Vec<String> = (0..1536).map(|_| format!("{:.9}", random.f64() / 10.0 - 0.05)).collect();
    format!("[{}]", numbers.join(","))
}
