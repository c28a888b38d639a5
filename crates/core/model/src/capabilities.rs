/// What a source can do. Everything downstream asks this, and never what kind of source it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceCapabilities {
    /// The source takes snapshots, which give a load its rows and its description of the schema. Without them,
    /// both arrive as transactions in its log.
    pub snapshots: bool,
    /// Table schemas come from a catalog, so a row that does not fit one shows schema drift, and a destination's
    /// table that does not match one is wrong. Without a catalog, a table is whatever its changes have shown of it.
    pub catalog: bool,
    /// The source's snapshots can be compared with a destination.
    pub comparisons: bool,
    /// Every column's type is declared. Otherwise some may be guessed from their values.
    pub declared_types: bool,
    /// Millrace creates objects at the source, which must be dropped before a removal ends.
    pub has_objects: bool,
}

impl SourceCapabilities {
    pub const ALL: Self =
        Self { snapshots: true, catalog: true, comparisons: true, declared_types: true, has_objects: true };
    /// The capabilities of a source that has nothing but its log.
    pub const NONE: Self =
        Self { snapshots: false, catalog: false, comparisons: false, declared_types: false, has_objects: false };
}

impl Default for SourceCapabilities {
    fn default() -> Self {
        Self::ALL
    }
}
