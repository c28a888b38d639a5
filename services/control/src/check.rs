//! `check`: holds the definitions against the sources, and gathers what the streams have met.

use millrace_model::api::Checked;

use crate::{Control, Error};

impl Control {
    pub async fn check(&self) -> Result<Checked, Error> {
        let definitions = self.store.definitions().await?;
        let mut findings = Vec::new();
        for (source, answer) in self.inquire(&definitions, definitions.sources.keys()).await? {
            let Some(inspection) = answer else {
                findings.push(format!("source {source} was not examined: no capture service answered. Start one."));
                continue;
            };
            let own = inspection.fault.iter().map(ToString::to_string).chain(inspection.gaps);
            findings.extend(own.map(|finding| format!("source {source}: {finding}")));
        }
        for stream in self.status().await?.streams {
            let fault = stream.error.iter().filter(|_| stream.state.needs_a_person());
            findings.extend(fault.chain(&stream.warnings).map(|finding| format!("{}: {finding}", stream.name())));
        }
        Ok(Checked { findings })
    }
}
