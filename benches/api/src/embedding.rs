//! The embedding that the API answers with.

/// All but the first of its 1,536 numbers, with commas between them.
pub fn numbers() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let numbers: Vec<String> = (1..1536).map(|_| format!("{:.9}", random.f64() / 10.0 - 0.05)).collect();
    numbers.join(",")
}
