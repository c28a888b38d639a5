//! The console and the API's viewer. They are a part of the binary, and hold no data.

use axum::{
    Router,
    extract::Path,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use include_dir::{Dir, include_dir};

use crate::Control;

static CONSOLE: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/console");
static SWAGGER_UI: Dir<'static> = include_dir!("$OUT_DIR/swagger-ui");

/// Text can become markup nowhere, and no other site can frame a button.
const CONSOLE_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const VIEWER_POLICY: &str =
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'";

pub(crate) fn is_page(path: &str) -> bool {
    matches!(path, "/" | "/docs") || path.starts_with("/console/") || path.starts_with("/docs/")
}

/// `None` for a file that is not for the browser.
fn media_type(name: &str) -> Option<&'static str> {
    match name.rsplit_once('.')?.1 {
        "css" => Some("text/css"),
        "html" => Some("text/html"),
        "js" => Some("text/javascript"),
        "svg" => Some("image/svg+xml"),
        _ => None,
    }
}

fn serve(folder: &'static Dir<'static>, name: &str, policy: &str) -> Response {
    let (Some(file), Some(media_type)) = (folder.get_file(name), media_type(name)) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let headers = [
        (CONTENT_TYPE, media_type),
        (CONTENT_SECURITY_POLICY, policy),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, file.contents()).into_response()
}

pub(crate) fn routes() -> Router<Control> {
    Router::new()
        .route("/", get(async || serve(&CONSOLE, "index.html", CONSOLE_POLICY)))
        .route("/console/{*name}", get(async |Path(name): Path<String>| serve(&CONSOLE, &name, CONSOLE_POLICY)))
        .route("/docs", get(async || Redirect::to("docs/")))
        .route("/docs/", get(async || serve(&CONSOLE, "viewer.html", VIEWER_POLICY)))
        .route("/docs/{name}", get(async |Path(name): Path<String>| serve(&SWAGGER_UI, &name, VIEWER_POLICY)))
}
