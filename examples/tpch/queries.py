"""The queries, with TPC-H's validation parameters. Nothing here knows of coded shuffles.

Each returns a lazy frame, in the order that the query asks for. Dask chooses how to join.
"""

from collections.abc import Callable

import dask.dataframe as dd
import pandas as pd

from examples.tpch.data import Tables


def during(dates: dd.Series, start: str, months: int) -> dd.Series:
    first = pd.Timestamp(start)
    return (dates >= first) & (dates < first + pd.DateOffset(months=months))


def discounted(items: dd.DataFrame) -> dd.Series:
    return items.l_extendedprice * (1 - items.l_discount)


def join(left: dd.DataFrame, right: dd.DataFrame, keys: str, how: str = "inner") -> dd.DataFrame:
    """`keys` is the left column and then the right one."""
    left_on, right_on = keys.split()
    return left.merge(right, how=how, left_on=left_on, right_on=right_on)


def ordered(frame: dd.DataFrame, columns: str, limit: int | None = None) -> dd.DataFrame:
    """A column that starts with a minus sign is in descending order."""
    names = columns.split()
    frame = frame.sort_values(
        [name.lstrip("-") for name in names], ascending=[name[0] != "-" for name in names]
    )
    return frame.head(limit, npartitions=-1, compute=False) if limit else frame


def total(values: dd.Series, name: str) -> dd.DataFrame:
    return values.to_frame(name).sum().to_frame(name)


def nations_of(db: Tables, region: str) -> dd.DataFrame:
    regions = db.region
    return join(db.nation, regions[regions.r_name == region], "n_regionkey r_regionkey")


def suppliers_in(db: Tables, nation: str) -> dd.DataFrame:
    nations = db.nation
    return join(db.supplier, nations[nations.n_name == nation], "s_nationkey n_nationkey")


def q1(db: Tables) -> dd.DataFrame:
    """Pricing summary."""
    items = db.lineitem
    items = items[items.l_shipdate <= pd.Timestamp("1998-09-02")]
    items = items.assign(price=discounted(items), charge=discounted(items) * (1 + items.l_tax))
    summary = items.groupby(["l_returnflag", "l_linestatus"]).agg(
        sum_qty=("l_quantity", "sum"),
        sum_base_price=("l_extendedprice", "sum"),
        sum_disc_price=("price", "sum"),
        sum_charge=("charge", "sum"),
        avg_qty=("l_quantity", "mean"),
        avg_price=("l_extendedprice", "mean"),
        avg_disc=("l_discount", "mean"),
        count_order=("l_quantity", "count"),
    )
    return ordered(summary.reset_index(), "l_returnflag l_linestatus")


def q2(db: Tables) -> dd.DataFrame:
    """Minimum cost supplier."""
    parts = db.part
    parts = parts[(parts.p_size == 15) & parts.p_type.str.endswith("BRASS")]
    suppliers = join(db.supplier, nations_of(db, "EUROPE"), "s_nationkey n_nationkey")
    offers = join(db.partsupp, parts, "ps_partkey p_partkey")
    offers = join(offers, suppliers, "ps_suppkey s_suppkey")
    cheapest = offers.groupby("p_partkey").ps_supplycost.min().reset_index()
    best = offers.merge(cheapest, on=["p_partkey", "ps_supplycost"])
    shown = ["s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone"]
    return ordered(best[[*shown, "s_comment"]], "-s_acctbal n_name s_name p_partkey", 100)


def q3(db: Tables) -> dd.DataFrame:
    """Shipping priority."""
    customers = db.customer
    orders = db.orders
    items = db.lineitem
    day = pd.Timestamp("1995-03-15")
    customers = customers[customers.c_mktsegment == "BUILDING"]
    orders = join(orders[orders.o_orderdate < day], customers, "o_custkey c_custkey")
    items = join(items[items.l_shipdate > day], orders, "l_orderkey o_orderkey")
    groups = items.assign(revenue=discounted(items)).groupby(
        ["l_orderkey", "o_orderdate", "o_shippriority"]
    )
    sums = groups.revenue.sum().reset_index()
    shown = ["l_orderkey", "revenue", "o_orderdate", "o_shippriority"]
    return ordered(sums[shown], "-revenue o_orderdate", 10)


def q4(db: Tables) -> dd.DataFrame:
    """Order priority checking."""
    orders = db.orders
    items = db.lineitem
    late = items[items.l_commitdate < items.l_receiptdate]
    orders = orders[during(orders.o_orderdate, "1993-07-01", 3)]
    orders = join(orders, late, "o_orderkey l_orderkey", "leftsemi")
    counts = orders.groupby("o_orderpriority").size().rename("order_count")
    return ordered(counts.reset_index(), "o_orderpriority")


def q5(db: Tables) -> dd.DataFrame:
    """Local supplier volume."""
    orders = db.orders
    customers = join(db.customer, nations_of(db, "ASIA"), "c_nationkey n_nationkey")
    orders = orders[during(orders.o_orderdate, "1994-01-01", 12)]
    orders = join(orders, customers, "o_custkey c_custkey")
    items = join(db.lineitem, orders, "l_orderkey o_orderkey").merge(
        db.supplier, left_on=["l_suppkey", "c_nationkey"], right_on=["s_suppkey", "s_nationkey"]
    )
    sums = items.assign(revenue=discounted(items)).groupby("n_name").revenue.sum()
    return ordered(sums.reset_index(), "-revenue")


def q6(db: Tables) -> dd.DataFrame:
    """Forecasting revenue change."""
    items = db.lineitem
    items = items[
        during(items.l_shipdate, "1994-01-01", 12)
        & items.l_discount.between(0.045, 0.075)  # 5 to 7 per cent, in floats
        & (items.l_quantity < 24)
    ]
    return total(items.l_extendedprice * items.l_discount, "revenue")


def q7(db: Tables) -> dd.DataFrame:
    """Volume shipping."""
    nations = db.nation
    items = db.lineitem
    nations = nations[nations.n_name.isin(["FRANCE", "GERMANY"])]
    suppliers = join(db.supplier, nations, "s_nationkey n_nationkey")
    suppliers = suppliers[["s_suppkey", "n_name"]].rename(columns={"n_name": "supp_nation"})
    customers = join(db.customer, nations, "c_nationkey n_nationkey")
    customers = customers[["c_custkey", "n_name"]].rename(columns={"n_name": "cust_nation"})
    items = join(
        items[during(items.l_shipdate, "1995-01-01", 24)], suppliers, "l_suppkey s_suppkey"
    )
    items = join(items, join(db.orders, customers, "o_custkey c_custkey"), "l_orderkey o_orderkey")
    items = items[items.supp_nation != items.cust_nation]
    items = items.assign(l_year=items.l_shipdate.dt.year, revenue=discounted(items))
    sums = items.groupby(["supp_nation", "cust_nation", "l_year"]).revenue.sum()
    return ordered(sums.reset_index(), "supp_nation cust_nation l_year")


def q8(db: Tables) -> dd.DataFrame:
    """National market share."""
    parts = db.part
    orders = db.orders
    customers = join(db.customer, nations_of(db, "AMERICA"), "c_nationkey n_nationkey")
    orders = orders[during(orders.o_orderdate, "1995-01-01", 24)]
    orders = join(orders, customers[["c_custkey"]], "o_custkey c_custkey")
    items = join(
        db.lineitem, parts[parts.p_type == "ECONOMY ANODIZED STEEL"], "l_partkey p_partkey"
    )
    items = join(items, orders, "l_orderkey o_orderkey")
    items = join(
        items, join(db.supplier, db.nation, "s_nationkey n_nationkey"), "l_suppkey s_suppkey"
    )
    items = items.assign(
        o_year=items.o_orderdate.dt.year,
        volume=discounted(items),
        brazilian=discounted(items).where(items.n_name == "BRAZIL", 0),
    )
    sums = items.groupby("o_year")[["brazilian", "volume"]].sum()
    return ordered((sums.brazilian / sums.volume).rename("mkt_share").reset_index(), "o_year")


def q9(db: Tables) -> dd.DataFrame:
    """Product type profit."""
    parts = db.part
    offers = join(db.partsupp, parts[parts.p_name.str.contains("green")], "ps_partkey p_partkey")
    suppliers = join(db.supplier, db.nation, "s_nationkey n_nationkey")
    offers = join(offers, suppliers, "ps_suppkey s_suppkey")
    items = db.lineitem.merge(
        offers, left_on=["l_partkey", "l_suppkey"], right_on=["ps_partkey", "ps_suppkey"]
    )
    items = join(items, db.orders, "l_orderkey o_orderkey")
    items = items.assign(
        o_year=items.o_orderdate.dt.year,
        sum_profit=discounted(items) - items.ps_supplycost * items.l_quantity,
    )
    sums = items.groupby(["n_name", "o_year"]).sum_profit.sum()
    return ordered(sums.reset_index(), "n_name -o_year")


def q10(db: Tables) -> dd.DataFrame:
    """Returned item reporting."""
    orders = db.orders
    items = db.lineitem
    orders = orders[during(orders.o_orderdate, "1993-10-01", 3)]
    items = join(items[items.l_returnflag == "R"], orders, "l_orderkey o_orderkey")
    lost = items.assign(revenue=discounted(items)).groupby("o_custkey").revenue.sum(split_out=True)
    customers = join(db.customer, db.nation, "c_nationkey n_nationkey")
    customers = join(customers, lost.reset_index(), "c_custkey o_custkey")
    shown = ["c_custkey", "c_name", "revenue", "c_acctbal", "n_name", "c_address", "c_phone"]
    return ordered(customers[[*shown, "c_comment"]], "-revenue", 20)


def q11(db: Tables) -> dd.DataFrame:
    """Important stock identification."""
    stock = join(db.partsupp, suppliers_in(db, "GERMANY"), "ps_suppkey s_suppkey")
    stock = stock.assign(value=stock.ps_supplycost * stock.ps_availqty)
    parts = stock.groupby("ps_partkey").value.sum().round(2).reset_index()
    return ordered(parts[parts.value > stock.value.sum() * 0.0001], "-value ps_partkey")


def q12(db: Tables) -> dd.DataFrame:
    """Shipping modes and order priority."""
    items = db.lineitem
    items = items[
        items.l_shipmode.isin(["MAIL", "SHIP"])
        & (items.l_shipdate < items.l_commitdate)
        & (items.l_commitdate < items.l_receiptdate)
        & during(items.l_receiptdate, "1994-01-01", 12)
    ]
    items = join(items, db.orders, "l_orderkey o_orderkey")
    high = items.o_orderpriority.isin(["1-URGENT", "2-HIGH"]).astype(int)
    items = items.assign(high_line_count=high, low_line_count=1 - high)
    counts = items.groupby("l_shipmode")[["high_line_count", "low_line_count"]].sum()
    return ordered(counts.reset_index(), "l_shipmode")


def q13(db: Tables) -> dd.DataFrame:
    """Customer distribution."""
    orders = db.orders
    orders = orders[~orders.o_comment.str.contains("special.*requests")]
    customers = join(db.customer, orders, "c_custkey o_custkey", "left")
    counts = customers.groupby("c_custkey").o_orderkey.count(split_out=True).to_frame("c_count")
    spread = counts.groupby("c_count").size().rename("custdist")
    return ordered(spread.reset_index(), "-custdist -c_count")


def q14(db: Tables) -> dd.DataFrame:
    """Promotion effect."""
    items = db.lineitem
    items = join(items[during(items.l_shipdate, "1995-09-01", 1)], db.part, "l_partkey p_partkey")
    promoted = discounted(items).where(items.p_type.str.startswith("PROMO"), 0)
    return total(promoted, "promo_revenue") * 100 / discounted(items).sum()


def q15(db: Tables) -> dd.DataFrame:
    """Top supplier."""
    items = db.lineitem
    items = items[during(items.l_shipdate, "1996-01-01", 3)]
    sums = items.assign(total_revenue=discounted(items)).groupby("l_suppkey").total_revenue.sum()
    sums = sums.round(4).reset_index()
    top = sums[sums.total_revenue == sums.total_revenue.max()]
    suppliers = join(db.supplier, top, "s_suppkey l_suppkey")
    shown = ["s_suppkey", "s_name", "s_address", "s_phone", "total_revenue"]
    return ordered(suppliers[shown], "s_suppkey")


def q16(db: Tables) -> dd.DataFrame:
    """Parts and supplier relationship."""
    parts = db.part
    suppliers = db.supplier
    parts = parts[
        (parts.p_brand != "Brand#45")
        & ~parts.p_type.str.startswith("MEDIUM POLISHED")
        & parts.p_size.isin([49, 14, 23, 45, 19, 3, 36, 9])
    ]
    suppliers = suppliers[~suppliers.s_comment.str.contains("Customer.*Complaints")]
    offers = join(db.partsupp, suppliers, "ps_suppkey s_suppkey")
    offers = join(offers, parts, "ps_partkey p_partkey")
    kinds = ["p_brand", "p_type", "p_size"]
    counts = offers[[*kinds, "ps_suppkey"]].drop_duplicates().groupby(kinds).size()
    return ordered(
        counts.rename("supplier_cnt").reset_index(), "-supplier_cnt p_brand p_type p_size"
    )


def q17(db: Tables) -> dd.DataFrame:
    """Small-quantity-order revenue."""
    parts = db.part
    parts = parts[(parts.p_brand == "Brand#23") & (parts.p_container == "MED BOX")]
    items = join(db.lineitem, parts, "l_partkey p_partkey")
    usual = items.groupby("l_partkey").l_quantity.mean().rename("usual").reset_index()
    items = items.merge(usual, on="l_partkey")
    return total(items[items.l_quantity < 0.2 * items.usual].l_extendedprice / 7, "avg_yearly")


def q18(db: Tables) -> dd.DataFrame:
    """Large volume customer."""
    sizes = db.lineitem.groupby("l_orderkey").l_quantity.sum(split_out=True).reset_index()
    orders = join(db.orders, sizes[sizes.l_quantity > 300], "o_orderkey l_orderkey")
    orders = join(orders, db.customer, "o_custkey c_custkey")
    shown = ["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "l_quantity"]
    return ordered(orders[shown], "-o_totalprice o_orderdate", 100)


def q19(db: Tables) -> dd.DataFrame:
    """Discounted revenue."""
    items = db.lineitem
    items = items[
        items.l_shipmode.isin(["AIR", "AIR REG"]) & (items.l_shipinstruct == "DELIVER IN PERSON")
    ]
    items = join(items, db.part, "l_partkey p_partkey")

    def offer(brand: int, size: str, containers: str, least: int, largest: int) -> dd.Series:
        return (
            (items.p_brand == f"Brand#{brand}")
            & items.p_container.isin([f"{size} {kind}" for kind in containers.split()])
            & items.l_quantity.between(least, least + 10)
            & items.p_size.between(1, largest)
        )

    chosen = items[
        offer(12, "SM", "CASE BOX PACK PKG", 1, 5)
        | offer(23, "MED", "BAG BOX PKG PACK", 10, 10)
        | offer(34, "LG", "CASE BOX PACK PKG", 20, 15)
    ]
    return total(discounted(chosen), "revenue")


def q20(db: Tables) -> dd.DataFrame:
    """Potential part promotion."""
    parts = db.part
    items = db.lineitem
    items = items[during(items.l_shipdate, "1994-01-01", 12)]
    shipped = items.groupby(["l_partkey", "l_suppkey"]).l_quantity.sum(split_out=True)
    parts = parts[parts.p_name.str.startswith("forest")]
    stock = join(db.partsupp, parts, "ps_partkey p_partkey").merge(
        shipped.reset_index(),
        left_on=["ps_partkey", "ps_suppkey"],
        right_on=["l_partkey", "l_suppkey"],
    )
    overstocked = stock[stock.ps_availqty > 0.5 * stock.l_quantity][["ps_suppkey"]]
    suppliers = join(
        suppliers_in(db, "CANADA"), overstocked.drop_duplicates(), "s_suppkey ps_suppkey"
    )
    return ordered(suppliers[["s_name", "s_address"]], "s_name")


def q21(db: Tables) -> dd.DataFrame:
    """Suppliers who kept orders waiting."""
    items = db.lineitem
    orders = db.orders
    late = items[items.l_receiptdate > items.l_commitdate]

    def suppliers_of_each_order(lines: dd.DataFrame) -> dd.DataFrame:
        pairs = lines[["l_orderkey", "l_suppkey"]].drop_duplicates()
        return pairs.groupby("l_orderkey").size(split_out=True).rename("suppliers").reset_index()

    everyone = suppliers_of_each_order(items)
    delayers = suppliers_of_each_order(late)
    waits = join(late, suppliers_in(db, "SAUDI ARABIA"), "l_suppkey s_suppkey")
    waits = join(waits, orders[orders.o_orderstatus == "F"], "l_orderkey o_orderkey")
    waits = waits.merge(everyone[everyone.suppliers > 1][["l_orderkey"]], on="l_orderkey")
    waits = waits.merge(delayers[delayers.suppliers == 1][["l_orderkey"]], on="l_orderkey")
    counts = waits.groupby("s_name").size().rename("numwait")
    return ordered(counts.reset_index(), "-numwait s_name", 100)


def q22(db: Tables) -> dd.DataFrame:
    """Global sales opportunity."""
    customers = db.customer
    customers = customers.assign(cntrycode=customers.c_phone.str[:2])
    customers = customers[customers.cntrycode.isin(["13", "31", "23", "29", "30", "18", "17"])]
    average = customers[customers.c_acctbal > 0].c_acctbal.mean()
    buyers = db.orders[["o_custkey"]].drop_duplicates()
    rich = join(customers[customers.c_acctbal > average], buyers, "c_custkey o_custkey", "left")
    summary = (
        rich[rich.o_custkey.isna()]
        .groupby("cntrycode")
        .agg(numcust=("c_acctbal", "count"), totacctbal=("c_acctbal", "sum"))
    )
    return ordered(summary.reset_index(), "cntrycode")


QUERIES: dict[int, Callable[[Tables], dd.DataFrame]] = {n: globals()[f"q{n}"] for n in range(1, 23)}
