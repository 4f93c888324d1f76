//! Whether rules coalesce when they do not say.

use super::Rules;
use super::expr::Root;
use super::write::WriteRule;

impl Rules {
    /// Why each change may matter to these rules. If there is no such reason they are a plain cache, which coalesces by
    /// default.
    pub fn why_each_change_matters(&self) -> Option<String> {
        if self.context.is_finite {
            return Some("the source is a file".into());
        }
        if self.context.has_sinks {
            return Some("there is a sink".into());
        }
        if let Some(notice) = self.writes.iter().find(|write| write.kind.is_notice()) {
            return Some(format!("a write of type `{}` tells of each change", notice.kind));
        }
        let written = self.calls_that_reach_a_write();
        self.calls.iter().enumerate().find_map(|(index, call)| match call.method() {
            _ if call.overlap => Some(format!("call `{}` overlaps", call.name)),
            method @ ("PUT" | "PATCH" | "DELETE") => Some(format!("call `{}` is a {method}", call.name)),
            _ if call.is_fallback || written.contains(&index) => None,
            _ => Some(format!("the result of call `{}` reaches no write", call.name)),
        })
    }

    fn calls_that_reach_a_write(&self) -> Vec<usize> {
        let reads = self.writes.iter().flat_map(WriteRule::reads).filter(|path| path.root == Root::Calls);
        let mut reached = super::calls_read(reads, self.calls.len());
        for index in self.call_order.iter().rev() {
            if reached.contains(index) {
                reached.extend(&self.calls[*index].after);
            }
        }
        reached
    }
}
