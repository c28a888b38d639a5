//! What a plan is made of. Each edit is skipped if the catalog shows that it has been made.

use millrace_connector::{AlterOutcome, Treatment};
use millrace_types::{ColumnType, NativeType};

use super::{TableRecord, record::IndexRecord};
use crate::SentType;

/// A column for the type map.
pub struct Wanted {
    pub base: NativeType,
    pub is_key: bool,
}

impl Wanted {
    /// The precision and scale of a numeric that declares them.
    pub fn precision_and_scale(&self) -> Option<(i32, i32)> {
        ColumnType { base: self.base.clone(), labels: None }.precision_and_scale()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub name: String,
    /// The column's type. `None` leaves it as it is.
    pub kind: Option<String>,
    pub not_null: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Edit {
    /// Adopts an existing table as it is. With `must_be_empty`, only if it has no rows.
    Create {
        record: Box<TableRecord>,
        must_be_empty: bool,
    },
    Drop,
    Rename {
        to: String,
    },
    Empty,
    AddColumn {
        column: Declared,
        fill: Option<(SentType, String)>,
    },
    DropColumn {
        name: String,
    },
    RenameColumn {
        number: i32,
        from: String,
        to: String,
    },
    /// Replaces a rename in a table that other sources share.
    CopyColumn {
        from: String,
        to: String,
    },
    /// Gives this stream's rows a new column's value, in a table that other sources share.
    FillColumn {
        name: String,
        fill: (SentType, String),
    },
    Reshape {
        columns: Vec<Declared>,
        key: Option<Vec<String>>,
    },
    CreateIndex {
        name: String,
        columns: Vec<String>,
        unique: bool,
    },
    DropIndex {
        name: String,
    },
    /// A view of all rows of the tables in `parts`.
    View {
        columns: Vec<String>,
        parts: Vec<String>,
    },
    DropView,
}

#[derive(Clone, Debug)]
pub(crate) struct EditStep {
    pub id: u32,
    /// The table's name at the destination when the step's turn comes.
    pub table: String,
    pub treatment: Treatment,
    pub edit: Edit,
}

#[derive(Default)]
pub(crate) struct EditSteps {
    pub steps: Vec<EditStep>,
    /// What is to be recorded once the steps have been made. `None` forgets a table.
    pub records: Vec<(u32, Option<TableRecord>)>,
    pub altered: AlterOutcome,
}

impl Edit {
    /// No row needs the edit, so a refusal is only worth a note.
    pub(crate) fn is_optional(&self) -> bool {
        matches!(self, Edit::CreateIndex { .. } | Edit::View { .. } | Edit::DropView)
    }

    /// `None` for an index that the destination is not to have.
    pub(crate) fn create_index(record: &TableRecord, index: &IndexRecord) -> Option<Self> {
        let columns = index.columns.iter().map(|number| record.numbered(*number)?.at.clone()).collect::<Option<_>>()?;
        // Another source may not have the constraint.
        let is_shared = record.table.binding.as_ref().is_some_and(|binding| binding.origin.is_some());
        Some(Edit::CreateIndex { name: index.at.clone()?, columns, unique: index.unique && !is_shared })
    }
}
