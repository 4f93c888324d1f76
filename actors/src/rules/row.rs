//! What the sinks get of a record.

use super::expr::{EvalError, Scope};
use super::value::Value;
use super::{Rules, json};

impl Rules {
    /// By default the record, with one more field for each result in `scope`.
    pub fn row(&self, scope: &Scope<'_>) -> Result<String, EvalError> {
        if let Some(output) = &self.output {
            return Ok(output.eval(scope)?.to_json());
        }
        let record = scope.record.and_then(|record| record.json()).unwrap_or("{}");
        let results = || {
            let calls = self.calls.iter().zip(scope.results).filter(|(call, _)| !call.is_fallback);
            calls.map(|(call, result)| (call.name.as_str(), result))
        };
        let size = record.len() + results().map(|(name, value)| name.len() + value.size() + 6).sum::<usize>();
        let mut row = String::with_capacity(size);
        if results().any(|(name, _)| record.contains(name)) || record.contains("\\u") {
            // A result replaces a field of the same name.
            row.push('{');
            for (name, value) in json::members(record).map(|(name, value)| (json::unquote(name), value)) {
                if !results().any(|(result, _)| result == name) {
                    json::push_name(&mut row, &name);
                    Value::json(value).push_json(&mut row);
                }
            }
        } else {
            json::push_compact(&mut row, record);
            row.pop();
        }
        for (name, value) in results() {
            json::push_name(&mut row, name);
            value.push_json(&mut row);
        }
        Ok(row + "}")
    }
}
