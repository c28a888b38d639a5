//! Posts alerts, in order and at least once. The URL is often a secret, so no message has it.

use std::{sync::Arc, time::Duration};

use millrace_model::{Fault, FaultCode, Result, Secret, Secrets};
use millrace_store::Store;
use serde_json::Value as Json;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhook {
    url: Secret,
    secrets: Arc<dyn Secrets>,
    http: reqwest::Client,
}

impl Webhook {
    pub fn new(url: Secret, secrets: Arc<dyn Secrets>) -> Result<Self> {
        let http = reqwest::Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let webhook = Self { url, secrets, http: http.build().map_err(Fault::interrupted)? };
        webhook.url().map(|_| webhook)
    }

    fn url(&self) -> Result<reqwest::Url> {
        let url = reqwest::Url::parse(self.url.resolve(&*self.secrets)?.trim()).ok();
        let wrong = || {
            Fault::new(
                FaultCode::InvalidUrl,
                "it is not an http:// or https:// URL",
                "Write one, or ${secret:NAME} for all of it.",
            )
        };
        url.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(wrong)
    }

    async fn post(&self, body: &Json) -> Result<()> {
        let status = self.http.post(self.url()?).json(body).send().await.map_err(|error| {
            let error = error.without_url();
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            FaultCode::WebhookFailed.fault(cause.unwrap_or(&error))
        });
        let status = status?.status();
        if !status.is_success() {
            return Err(FaultCode::WebhookFailed.fault(format!("it answers {status}")));
        }
        Ok(())
    }

    pub(super) async fn call_all(&self, store: &Store) -> Result<()> {
        while let Some((id, mut body)) = store.take_call(TIMEOUT + TIMEOUT / 2).await? {
            body["id"] = id.into();
            let outcome = self.post(&body).await;
            if let Err(fault) = &outcome {
                tracing::warn!("the webhook has not taken an alert, which is tried again: {fault}");
            }
            store.end_call(id, outcome.is_ok()).await?;
        }
        Ok(())
    }
}
