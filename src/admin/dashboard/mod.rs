//! The dashboard's files, which are part of the binary. They hold no data, so they need no token.

use axum::Router;
use axum::routing::get;
use http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 13] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/app.js", SCRIPT, include_str!("app.js")),
    ("/api.js", SCRIPT, include_str!("api.js")),
    ("/cache.js", SCRIPT, include_str!("cache.js")),
    ("/list.js", SCRIPT, include_str!("list.js")),
    ("/overview.js", SCRIPT, include_str!("overview.js")),
    ("/patch.js", SCRIPT, include_str!("patch.js")),
    ("/tenants.js", SCRIPT, include_str!("tenants.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/chart.js", SCRIPT, include_str!("chart.js")),
    ("/fleet.js", SCRIPT, include_str!("fleet.js")),
    ("/requests.js", SCRIPT, include_str!("requests.js")),
];

/// Nothing is loaded from elsewhere, and with trusted types the browser refuses to read any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers =
            [(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (REFERRER_POLICY, "no-referrer")];
        router.route(path, get(move || std::future::ready((headers.clone(), text))))
    })
}
