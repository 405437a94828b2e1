from crewledger.receipts.db.database import Transaction
from crewledger.receipts.migrations.class_names import rename_classes


def migrate(transaction: Transaction) -> None:
    for column in ("payload_json", "result_json", "writes_json"):
        rename_classes(transaction, "receipts", ("receipt_id",), column)
    rename_classes(transaction, "approvals", ("approval_id",), "payload_json")
