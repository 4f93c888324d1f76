//! Whether a pipeline coalesces. None changes that by itself.

use crate::rules::spec::{Invalid, RulesSpec};
use crate::rules::{CompileContext, Rules};
use crate::status::view::{Coalescing, RulesVersion};

pub struct Mode {
    pub coalescing: Coalescing,
    /// See [`RulesVersion::predates_coalescing`].
    pub predates_coalescing: bool,
}

/// Compiles `spec` for a pipeline in which `live` is in force, or for a new one.
pub fn compile(
    spec: &RulesSpec,
    context: &CompileContext,
    live: Option<&RulesVersion>,
) -> Result<(Rules, Mode), Invalid> {
    let mut rules = Rules::compile(spec, context)?;
    let predates_coalescing = spec.coalesce.is_none() && live.is_some_and(|live| live.predates_coalescing);
    let reason = match (spec.coalesce, rules.why_each_change_matters()) {
        (Some(_), _) => "the rules say so".into(),
        (None, Some(reason)) => reason,
        (None, None) if predates_coalescing => {
            let reason = "the pipeline was started by a release that had none".to_owned();
            rules.set_coalescing(false, Some(reason.clone()))?;
            reason
        }
        (None, None) => "the rules are a plain cache".into(),
    };
    let coalescing = Coalescing { is_on: rules.coalesces, reason };
    if spec.coalesce.is_none() && live.is_some_and(|live| live.coalesces != coalescing.is_on) {
        let message =
            format!("coalescing would turn {coalescing}; say which you want, with `coalesce = true` or `false`");
        return Err(Invalid::new(&["rules", "coalesce"], message));
    }
    Ok((rules, Mode { coalescing, predates_coalescing }))
}
