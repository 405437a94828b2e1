from crewledger.receipts.db.database import Transaction
from crewledger.receipts.migrations.class_names import rename_classes


def migrate(transaction: Transaction) -> None:
    rename_classes(transaction, "journal", ("state_id", "began"), "body_json")
