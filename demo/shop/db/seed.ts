import { db } from "../src/db.ts"

await db.query("INSERT INTO cart VALUES ('Mug', 1200, 2), ('Tea', 450, 1) ON CONFLICT DO NOTHING")
