from evenstep_policy.families import FAMILIES
from tests.support.toy_family import TABLE_LINE

if __name__ == "__main__":
    FAMILIES.update(TABLE_LINE)
    from evenstep_service.commands import main

    main()
