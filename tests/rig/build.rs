//! Writes the macro `test_each_case`, which makes a test of each file in tests/cases.

use std::{error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=../cases");
    let mut tests = Vec::new();
    for entry in fs::read_dir("../cases")? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".sql") {
            let function = name.replace('-', "_");
            tests
                .push(format!("#[test] $(#[$attribute])* fn {function}() {{ $run(&$crate::Case::read({name:?})) }}\n"));
        }
    }
    tests.sort();
    let definition = format!(
        "/// A test for each case, named after its file, that gives it to `$run`.\n#[macro_export]\n\
         macro_rules! test_each_case {{ ($run:ident $(, #[$attribute:meta])*) => {{ {} }} }}",
        tests.concat()
    );
    Ok(fs::write(Path::new(&std::env::var("OUT_DIR")?).join("cases.rs"), definition)?)
}
