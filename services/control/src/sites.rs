//! Orders about remote sites.

use millrace_api::Reset;
use millrace_model::report::LoadAction;
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{finish, order, start_command},
    goal::Goal,
    loads::order_load,
    status::View,
};

/// Drops what the site has not confirmed, and loads the site again.
pub(crate) async fn reset_site(control: &Control, Reset { stream }: Reset) -> Result<Uuid, Error> {
    let reset_stream = |edit: &mut Edit, view: &View<'_>| {
        if !view.stream.settings.url.is_mailbox() {
            let name = view.stream.name();
            return Err(Error::NotNow(format!(
                "{name} goes to no mailbox; `millrace load {name}` copies its tables anew"
            )));
        }
        let number = order_load(edit, view, None, LoadAction::Copy);
        order(edit, view, |orders| orders.reset = Some(number));
        Ok(())
    };
    let (edit, ids) = start_command(control, &stream, reset_stream).await?;
    let goal = Goal::Loading(ids.iter().map(|id| (id.clone(), edit.plan.revision)).collect());
    finish(edit, goal, &ids).await
}
