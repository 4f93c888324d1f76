//! The dashboard's files, built into the binary.

use actix_web::http::StatusCode;

use super::failure::Failure;
use super::route::{Call, Text};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("dashboard/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "address.js",
    "api.js",
    "backfill.js",
    "charts.js",
    "editor.js",
    "format.js",
    "icon.svg",
    "live.js",
    "main.js",
    "parts.js",
    "style.css",
    "template.js",
    "view-instances.js",
    "view-key.js",
    "view-keys.js",
    "view-letters.js",
    "view-overview.js",
    "view-replay.js",
    "view-rules.js",
    "view-sign-in.js",
    "view-spend.js",
    "vendor/LICENSES.txt",
    "vendor/codemirror.js",
    "vendor/preact.js",
    "vendor/uplot.css",
    "vendor/uplot.js",
];

pub async fn page(_: Call) -> Result<Text, Failure> {
    Ok(Text("text/html; charset=utf-8", include_str!("dashboard/index.html").into()))
}

pub async fn asset(call: Call) -> Result<Text, Failure> {
    file(&call.key)
}

pub async fn vendored_asset(call: Call) -> Result<Text, Failure> {
    file(&format!("vendor/{}", call.key))
}

fn file(name: &str) -> Result<Text, Failure> {
    let found = FILES.iter().find(|(known, _)| *known == name);
    let (_, text) = found.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "the dashboard has no such file"))?;
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    Ok(Text(kind, text.to_string()))
}
