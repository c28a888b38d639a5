//! `check`: holds the definitions against the sources, the destinations and the queues.

use futures_util::future::try_join_all;
use millrace_model::{
    api::{Checked, State},
    report::StreamInquiry,
};
use millrace_store::{Service, StreamPlan};

use crate::{Control, Error};

impl Control {
    async fn check_stream(&self, stream: &StreamPlan) -> Result<Vec<String>, Error> {
        let inquiry = StreamInquiry { destination: stream.destination.clone(), stream: stream.id.clone() };
        let unanswered = || vec!["its destination was not examined: no apply service answered. Start one.".to_owned()];
        let findings: Vec<String> = self.store.inquire(Service::Apply, &inquiry).await?.unwrap_or_else(unanswered);
        Ok(findings.into_iter().map(|finding| format!("{}: {finding}", stream.name())).collect())
    }

    pub async fn check(&self) -> Result<Checked, Error> {
        const AT_ONCE: usize = 8;
        let (definitions, plan) = (self.store.definitions().await?, self.store.plan().await?);
        let (mut findings, streams): (_, Vec<_>) =
            (Vec::new(), plan.streams.iter().filter(|stream| !stream.ending).collect());
        let read = |name: &&String| plan.captures.iter().any(|capture| capture.source == **name && !capture.ending);
        for (source, answer) in
            self.inquire(&definitions, definitions.sources.keys().filter(read).collect::<Vec<_>>().into_iter()).await?
        {
            let Some(inspection) = answer else {
                findings.push(format!("source {source} was not examined: no capture service answered. Start one."));
                continue;
            };
            let own = inspection.fault.iter().map(ToString::to_string).chain(inspection.gaps);
            findings.extend(own.map(|finding| format!("source {source}: {finding}")));
        }
        for streams in streams.chunks(AT_ONCE) {
            findings.extend(try_join_all(streams.iter().map(|stream| self.check_stream(stream))).await?.concat());
        }
        for stream in self.status().await?.streams {
            let (name, fault) = (stream.name(), stream.error.iter().filter(|_| stream.state.needs_a_person()));
            let paused = (stream.state == State::Paused)
                .then(|| format!("it is paused, so its queue grows. Run `millrace resume {name}`."));
            findings.extend(fault.chain(&paused).chain(&stream.warnings).map(|finding| format!("{name}: {finding}")));
        }
        Ok(Checked { findings })
    }
}
