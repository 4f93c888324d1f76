//! The numbers that tell one writer's work from another's. Each writer starts from a random one, so no two make the same.

/// Leaves room to count on from it without reaching 0.
fn fresh() -> u64 {
    fastrand::u64(1..u64::MAX - (1 << 52))
}

/// What a partition's fence holds. Each transaction of its owner moves it on by one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Epoch(pub u64);

impl Epoch {
    /// That of a partition which nobody has taken.
    pub const ABSENT: Self = Self(0);

    pub fn fresh() -> Self {
        Self(fresh())
    }

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(1))
    }

    /// Whether this is `other`, or was counted on from it.
    pub fn is_at_or_after(self, other: Self) -> bool {
        self != Self::ABSENT && self.0.wrapping_sub(other.0) < 1 << 32
    }
}

/// Names one version of a key's state, or of a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Version(pub u64);

impl Version {
    /// The version of what is not stored.
    pub const ABSENT: Self = Self(0);

    pub fn fresh() -> Self {
        Self(fresh())
    }
}

/// Names one running process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct InstanceId(pub u64);

impl InstanceId {
    pub fn fresh() -> Self {
        Self(fresh())
    }
}
