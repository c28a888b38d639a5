//! Unpacks the files of Swagger UI that the API's viewer loads.

use std::{error::Error, fs, io, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=console");
    let folder = Path::new(&std::env::var("OUT_DIR")?).join("swagger-ui");
    fs::create_dir_all(&folder)?;
    let mut archive = zip::ZipArchive::new(io::Cursor::new(utoipa_swagger_ui_vendored::SWAGGER_UI_VENDORED))?;
    for index in 0..archive.len() {
        let mut file = archive.by_index(index)?;
        let path = file.enclosed_name().unwrap_or_default();
        for name in ["swagger-ui.css", "swagger-ui-bundle.js"] {
            if path.ends_with(Path::new("dist").join(name)) {
                io::copy(&mut file, &mut fs::File::create(folder.join(name))?)?;
            }
        }
    }
    Ok(())
}
