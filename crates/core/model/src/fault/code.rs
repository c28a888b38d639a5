//! The stable code of each kind of fault. docs/faults.md says what each means.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Fault, Severity};

macro_rules! fault_codes {
    ($($severity:ident { $($code:ident,)* })*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum FaultCode {
            $($($code,)*)*
            /// Another version has stored the fault.
            #[default]
            #[serde(other)]
            Unknown,
        }

        impl FaultCode {
            pub const ALL: &[FaultCode] = &[$($(FaultCode::$code,)*)* FaultCode::Unknown];

            pub fn severity(self) -> Severity {
                match self {
                    $($(FaultCode::$code)|* => Severity::$severity,)*
                    FaultCode::Unknown => Severity::Blocked,
                }
            }
        }
    };
}

fault_codes! {
    Transient {
        ServerUnreachable,
        ConnectionLost,
        ServerBusy,
        NoPrimary,
        UnexpectedReply,
        LockWait,
        PeerWait,
        Superseded,
        ConcurrentDdl,
        LoadPostponed,
        LoadStalled,
        ComparisonInterrupted,
        Cancelled,
        DestinationRewound,
        SlotMoved,
        TopicMissing,
        KafkaUnavailable,
        QueueUnavailable,
        StoreUnavailable,
        WebhookFailed,
        RowMalformed,
        Interrupted,
    }
    Setup {
        SecretMissing,
        InvalidUrl,
        LoginFailed,
        TlsFailed,
        PoolerInTheWay,
        ServerUnsupported,
        SourceNotReady,
        PermissionDenied,
        EncodingMismatch,
        StatementFailed,
        KafkaRefused,
        InvalidTopic,
        QueueMismatch,
        QueueInUse,
        StorageFailed,
        StoreReplaced,
        StoreInUse,
        VersionMismatch,
        TableShared,
        SubscriptionRefused,
        RuleFailedInLoad,
        MaskKeyMismatch,
        WrongSite,
        SiteBacklogFull,
        LoadBug,
    }
    Blocked {
        RowConflict,
        WriteRefused,
        ValueUnfit,
        MessageTooLarge,
        DdlRefused,
        DdlHeld,
        DdlUnsupported,
        SchemaDrift,
        ColumnsDiffer,
        TableMissing,
        TableHasRows,
        NameClash,
        DestinationIsSource,
        UntrustedCode,
        RuleFailed,
        WouldLoseRows,
        AppendViolated,
        HistoryTaken,
        ProcedureDiffers,
        InvalidRequest,
        SnapshotTimeout,
        NotComparable,
        Unsupported,
        PeerDiverged,
        SiteDiverged,
        LogUnreadable,
        MessageMalformed,
        TopicReplaced,
        NewerFormat,
        Bug,
    }
    Lost {
        SourceGap,
        StreamGap,
    }
}

impl FaultCode {
    /// A fault that has no remedy yet.
    pub fn fault(self, cause: impl fmt::Display) -> Fault {
        Fault::new(self, cause, "")
    }
}

impl fmt::Display for FaultCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_code_under_its_severity() {
        let manual = include_str!("../../../../../docs/faults.md");
        let severities = [Severity::Transient, Severity::Setup, Severity::Blocked, Severity::Lost];
        for (section, severity) in manual.split("\n## ").skip(1).zip(severities) {
            let mut listed: Vec<_> =
                section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
            let codes = FaultCode::ALL.iter().filter(|code| code.severity() == severity);
            let mut codes: Vec<_> = codes.map(ToString::to_string).collect();
            listed.sort();
            codes.sort();
            assert_eq!(listed, codes);
        }
    }
}
